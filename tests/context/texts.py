"""Kinds of text that tools return. Each function makes about `size` characters of its kind."""

import argparse
import base64
import inspect
import json
import string
import uuid
from pydoc_data.topics import topics

PROSE = " ".join(" ".join(topics[name] for name in ("execmodel", "objects", "naming")).split())
CODE = inspect.getsource(argparse)
CHINESE = [
    "客户昨天下午来电，说包裹还没有送到。",
    "仓库确认货物已经在星期一发出。",
    "由于天气原因，部分航班被迫取消。",
    "我们建议先核对收货地址，再联系快递公司。",
    "退款通常会在五个工作日内退回原来的账户。",
    "这家餐厅的招牌菜是清蒸鲈鱼。",
    "会议决定把发布日期推迟到下个月。",
    "如果问题仍然存在，请重新启动设备。",
    "博物馆每周二闭馆，节假日照常开放。",
]
RUSSIAN = [
    "Клиент позвонил вчера и сказал, что посылка ещё не пришла.",
    "Склад подтвердил отправку товара.",
    "Из-за погоды несколько рейсов отменили.",
    "Советуем проверить адрес и связаться с курьером.",
    "Деньги обычно возвращаются в течение пяти рабочих дней.",
    "Музей закрыт по вторникам.",
    "На совещании решили перенести выпуск на следующий месяц.",
]
AMHARIC = ["ሰላም", "ትዕዛዜ", "አልደረሰም", "እባክዎ", "ገንዘቤን", "ይመልሱ"]


def _excerpt(text):
    def make(choose, size):
        start = choose.randrange(len(text))
        return (text * (size // len(text) + 2))[start : start + size]

    return make


def _lines(line, separator):
    def make(choose, size):
        text = ""
        while len(text) < size:
            text += line(choose) + separator
        return text

    return make


def _record(choose):
    id = str(uuid.UUID(int=choose.getrandbits(128)))
    return json.dumps({"id": id, "status": choose.choice(["paid", "open"]), "items": 3})


def _code(alphabet, length):
    return lambda choose: "".join(choose.choices(alphabet, k=length))


syllables = _lines(lambda c: "".join(c.choice("jkvxz") + c.choice("aiuy") for _ in range(3)), " ")
"""Text whose price the estimate does not know."""

KINDS = {
    "prose": _excerpt(PROSE),
    "code": _excerpt(CODE),
    "chinese": lambda choose, size: _lines(lambda c: c.choice(CHINESE), "")(choose, size // 3),
    "russian": _lines(lambda choose: choose.choice(RUSSIAN), " "),
    "escapes": _lines(lambda choose: json.dumps(choose.choice(RUSSIAN)), ","),
    "ids": _lines(_record, ", "),
    "csv": _lines(lambda c: ",".join(f"{c.uniform(0, 9999):.2f}" for _ in range(6)), "\n"),
    "base64": lambda choose, size: base64.b64encode(choose.randbytes(size * 3 // 4)).decode(),
    "letters": _lines(_code(string.ascii_lowercase, 9), " "),
    "slugs": _lines(_code(string.ascii_lowercase + string.digits, 24), "\n"),
    "emoji": lambda choose, size: _code([*map(chr, range(0x1F600, 0x1F640))], size // 4)(choose),
    "amharic": lambda choose, size: _lines(lambda c: c.choice(AMHARIC), " ")(choose, size // 3),
}
