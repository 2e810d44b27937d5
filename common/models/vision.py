from common.models.pretrained import DecoderOnly

VisionLanguage = DecoderOnly  # only until common/pairs/photos.py is deleted
