"""What exists only so that programs written for TileLang run here."""
