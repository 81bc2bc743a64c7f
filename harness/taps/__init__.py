"""The ways in which traffic comes in. Taps only translate; the pipeline decides."""
