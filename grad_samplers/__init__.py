"""Per-record gradients of one torch call, computed from its input and its output gradient.

A *record* is one example. The functions here return `SampleGrads` (see `sample_grads.py`), which give the norm of each
record's gradient and the weighted sum of those gradients: the two things that clipping needs.

Shapes are written in brackets. Throughout the package, B is the number of records, and T the number of terms that are
added up to make one record's gradient, such as the tokens of a sequence.
"""
