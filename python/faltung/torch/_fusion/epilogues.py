def fuse(graph):
    pass
