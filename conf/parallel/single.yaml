# One process on one device.
layout: single
