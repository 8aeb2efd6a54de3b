"""An import path of the first release."""

from kvhal.format.keys import Media as Media
from kvhal.format.keys import Prompt as Prompt
