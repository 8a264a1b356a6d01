"""Builds the output Vector: encoding, assembling and slicing.

The entry points are `encoder.learn_encodings`, `assembler.Assembler`, `slicer.add_slice`, and
`builtin_stages`, which builds the same Vector from built-in Spark stages.
"""
