"""Feature extraction from images."""

lazy from separa.images.hu import HuMoments as HuMoments

__all__ = [name for name in dir() if not name.startswith("_")]
