"""A timm ViT that accepts prefixes, the sources of those prefixes, backbone tuning and ArcFace."""
