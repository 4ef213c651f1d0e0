"""Neighbor search, instance selection and k-means clustering."""

lazy from separa.neighbors.editing import HartCondenser as HartCondenser
lazy from separa.neighbors.editing import WilsonEditor as WilsonEditor
lazy from separa.neighbors.kmeans import CMeans as CMeans
lazy from separa.neighbors.nearest import NearestNeighbors as NearestNeighbors
lazy from separa.neighbors.voronoi import VoronoiEditor as VoronoiEditor

__all__ = [name for name in dir() if not name.startswith("_")]
