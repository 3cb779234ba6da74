"""Many events fitted together: one robust, sparse least-squares problem, in which each kind of knowledge is a term.

Pooling, calibration and tracking differ only in their terms. `terms` holds the measurements and priors, `clocks` the
parameters of a clock, `least_squares` the Levenberg-Marquardt solver, and `adjustment` the loop that also estimates
the noise and the priors' widths.
"""
