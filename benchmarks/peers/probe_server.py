"""A plain FastAPI handler around the probe, in both usual forms: /predict is `def`, and /predict-async `async def`.

python probe_server.py IMAGE_SIZE HEAD.npz
"""

import socket
import sys

import numpy as np
import timm
import torch
import uvicorn
from fastapi import FastAPI, UploadFile
from PIL import Image

image_size, head = int(sys.argv[1]), dict(np.load(sys.argv[2]))
model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=image_size).eval()
mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
app = FastAPI(telemetry={"auto_configure": False})


@app.post("/predict")
def predict_label(file: UploadFile):
    image = np.array(Image.open(file.file).convert("RGB").resize((image_size, image_size)))
    with torch.inference_mode():
        features = model((torch.from_numpy(image).permute(2, 0, 1)[None] / 255 - mean) / std).numpy()
    return [{"label": str(head["classes"][(features @ head["weight"].T + head["bias"]).argmax()])}]


@app.post("/predict-async")
async def predict_label_on_event_loop(file: UploadFile):
    return predict_label(file)


listener = socket.create_server(("127.0.0.1", 0))
print(f"Serving at http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_keep_alive=75)).run([listener])
