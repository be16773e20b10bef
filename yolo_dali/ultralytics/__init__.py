"""Our loader under Ultralytics: `model.predict(source, predictor=predictor(model))`. See docs/ultralytics.md."""

from yolo_dali.ultralytics.predictors import predictor

__all__ = ["predictor"]
