"""Physical models that controllers and simulators share."""
