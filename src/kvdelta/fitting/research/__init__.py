"""The fits of the research rungs. Each is imported only when its rung is calibrated."""
