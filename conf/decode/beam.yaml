method: beam
beam: 4
