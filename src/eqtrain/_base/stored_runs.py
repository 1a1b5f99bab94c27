"""The one switch by which a stored run goes on as it was begun."""

import jax

begun_before_0_3 = jax.make_user_context(False)
"""Set while such a run resumes or opens its data. JAX keeps apart what is traced under it.

Those runs let each microbatch be a batch of its own, had no rule for a phase's schedule, and found
a model's layers by its fields alone. They split their data without looking for copies or patients,
validated on a test split, and read doubtful data as it stood.
"""
