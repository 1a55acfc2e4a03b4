default: auto
