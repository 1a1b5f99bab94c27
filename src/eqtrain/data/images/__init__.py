"""Data sets of images.

`finding` chooses one of the `readers`, which lists the data's fields. `interpreting` makes an
`ImageSource` of them for every split.
"""
