"""Array types, time units, errors, options and kernel compilation."""
