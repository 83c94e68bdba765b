"""Whether the name of a flag, a variable or a JSON key says that its value is a credential."""

import re

# A name that ends in one of these always holds a credential.
_CERTAIN = r"password|passwd|pass|pwd|passphrase|secret|credential|authorization|auth|cookie|signature|sig"
# These are also everyday words of models and caches, so the word before them decides.
_AMBIGUOUS = r"key|token"
_OF_A_CREDENTIAL = r"""api|access|secret|private|account|auth|oauth|bearer|session|refresh|security|sas|shared|hf|hub
    |license|encryption|signing|subscription|master|admin"""
_OF_SOMETHING_ELSE = r"""eos|bos|eot|pad|unk|sep|cls|mask|start|end|stop|first|last|next|per|from|special|think|image
    |video|audio|vision|placeholder|adapter|cache|hash|lookup|routing|partition|sort|public|prefix"""
ENDINGS = rf"(?:{_CERTAIN}|{_AMBIGUOUS})"


def _ends_with(pattern: str, name: str) -> bool:
    return re.search(rf"(?:^|_)(?:{pattern})(?:_?\d+)?$", name, re.VERBOSE) is not None


def is_secret_name(name: str, *, describes_model: bool = False) -> bool:
    """`describes_model` is for settings in which a key or a token is the model's unless it is plainly a credential."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name[-80:]).lower()
    if _ends_with(rf"(?:{_OF_A_CREDENTIAL})_?(?:{_AMBIGUOUS})s?|\w*password", name):
        return True
    if _ends_with(rf"(?:{_CERTAIN})s?", name):
        return not (describes_model and _ends_with("pass|sig|signature", name))  # A compiler has these too.
    ambiguous = _ends_with(_AMBIGUOUS, name)
    return ambiguous and not describes_model and not _ends_with(rf"(?:{_OF_SOMETHING_ELSE})_(?:{_AMBIGUOUS})", name)
