"""A frame every half second of a video on the server: python triton_client.py localhost:8001 PATH"""

import sys

from tritonclient.grpc import InferenceServerClient

address, path = sys.argv[1:]
client, first_frame = InferenceServerClient(address), 0
while first_frame >= 0:
    reply = client.infer("yolo_dali", [], parameters={"path": path, "interval": 0.5, "first_frame": first_frame})
    print(reply.as_numpy("timestamps").tolist(), reply.as_numpy("images").shape)
    if damage := reply.as_numpy("damage").tobytes().decode():
        print(damage)
    first_frame = int(reply.as_numpy("next_frame")[0])
