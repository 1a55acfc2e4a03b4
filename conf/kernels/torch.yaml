default: torch
