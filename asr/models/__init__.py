"""The networks, as plain torch modules: encoders in `encoders/`, and the head that each family puts over them."""
