"""What to run: the scenario schema, the bundled scenarios and the parts they describe."""
