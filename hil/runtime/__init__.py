"""The closed loop and its clocks. No other package imports SimPy."""
