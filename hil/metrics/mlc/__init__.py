"""The exposure error, fluence and delivery metrics of an MLC."""
