"""The parts of the language-model recipe: its text and its model."""
