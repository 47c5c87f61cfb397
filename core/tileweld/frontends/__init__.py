"""Other frameworks' models as graphs."""
