"""Recipes: the choices of one experiment each."""
