"""Our loader under Ultralytics: `model.predict(source, predictor=predictor(model))`. See docs/ultralytics.md."""

from yolo_dali.ultralytics.choice import predictor

__all__ = ["predictor"]
