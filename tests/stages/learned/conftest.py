from tests.learning.conftest import photos as photos
