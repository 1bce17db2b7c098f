"""What a model should give, by the library that defines its format."""
