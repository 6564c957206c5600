"""Finding text that must not be kept or shared, and making runs without it."""
