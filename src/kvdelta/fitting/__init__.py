"""Everything that makes a profile. `calibration` is the way in, and `recipes` leads to each predictor's fit.

Nothing here runs during a restore. Any arithmetic is allowed, exact or not, because the results are stored.
"""
