"""Builds a model in a lower precision: its calibration data, and the search for what must stay in fp32."""
