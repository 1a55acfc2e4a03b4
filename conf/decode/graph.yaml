method: graph
