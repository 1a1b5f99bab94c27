"""The one switch by which a stored run goes on as it was begun."""

import jax

begun_before_0_3 = jax.make_user_context(False)
"""Set while `fit` resumes such a run. JAX keeps apart what is traced with and without it.

Those runs let each microbatch be a batch of its own, had no rule for a phase's schedule, and found
a model's layers by its fields alone.
"""
