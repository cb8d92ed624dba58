"""Models: pretrained backbones, small CNNs, and the devices and ONNX tools that run them."""
