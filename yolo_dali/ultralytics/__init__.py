"""Our loader under Ultralytics: `model.predict(source, predictor=predictor(model))`."""

from yolo_dali.ultralytics.choice import predictor

__all__ = ["predictor"]
