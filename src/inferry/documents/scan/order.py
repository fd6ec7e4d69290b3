"""Where in the reading order a region belongs that the model first left out."""

from inferry.documents.records import Block, Box


def place_of(box: Box, blocks: list[Block]) -> int:
    """The index at which to insert it, by the two rules of Breuel's partial order.

    Within a column, what is higher comes first. So does a column on the left, unless something
    that spans both columns lies between the two.
    """
    boxes = [block.box for block in blocks if block.box]
    place = 0
    for index, block in enumerate(blocks):
        if not block.box or block.label in ("page_header", "page_footer"):
            place += place == index and block.label == "page_header"
        elif _share_a_column(block.box, box):
            if _middle(block.box) > _middle(box):
                break
            place = index + 1
        elif _comes_first(block.box, box, boxes):
            place = index + 1
    return place


def _middle(box: Box) -> float:
    return (box[1] + box[3]) / 2


def _share_a_column(a: Box, b: Box) -> bool:
    return min(a[2], b[2]) > max(a[0], b[0])


def _comes_first(other: Box, box: Box, boxes: list[Box]) -> bool:
    """For two boxes of which one is wholly to the left of the other."""
    upper, lower = sorted((_middle(other), _middle(box)))
    is_parted = any(
        upper < _middle(each) < lower
        and _share_a_column(each, other)
        and _share_a_column(each, box)
        for each in boxes
    )
    return _middle(other) < _middle(box) if is_parted else other[0] < box[0]
