-- How many tokens a text or a file makes, before any model has said so. The prices are those of the costliest of three
-- tokenizers (Mistral's two and SmolLM2's), so that a kind of text that no report has covered yet cannot overflow.

-- Tokens by kind. Tokenizers agree closely on words, and differ severalfold on the rest; see rates.sql.
CREATE TYPE turnlog.mix AS (
    words  bigint, -- Latin letters, punctuation and spaces
    digits bigint, -- numbers and ids
    wide   bigint, -- all other scripts
    opaque bigint, -- images, files and encrypted reasoning
    markup bigint  -- the keys and brackets of JSON, for which each model has a template of its own
);

-- What one estimated token of each kind counts as.
CREATE TYPE turnlog.rates AS (words real, digits real, wide real, opaque real, markup real);

CREATE FUNCTION turnlog._plus(one turnlog.mix, other turnlog.mix) RETURNS turnlog.mix
LANGUAGE sql IMMUTABLE
RETURN ROW((one).words + (other).words, (one).digits + (other).digits, (one).wide + (other).wide,
           (one).opaque + (other).opaque, (one).markup + (other).markup)::turnlog.mix;

CREATE FUNCTION turnlog._tokens_at(mix turnlog.mix, rates turnlog.rates) RETURNS double precision
LANGUAGE sql IMMUTABLE
RETURN (mix).words * (rates).words + (mix).digits * (rates).digits + (mix).wide * (rates).wide
     + (mix).opaque * (rates).opaque + (mix).markup * (rates).markup;

-- JSON text with each escape as one character of its kind, so that the quotes that are left are markup.
CREATE FUNCTION turnlog._unescaped(source text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    source := replace(replace(replace(source, '\\', '/'), '\"', '#'), '\n', '.');
    IF strpos(source, '\u') > 0 THEN
        source := regexp_replace(source COLLATE "C", '\\u00[0-7][0-9a-fA-F]', '<', 'g');
        source := regexp_replace(source COLLATE "C", '\\u0[0-7][0-9a-fA-F]{2}', U&'\0434', 'g');
        source := regexp_replace(source COLLATE "C", '\\u[0-9a-fA-F]{4}', U&'\4E2D', 'g');
    END IF;
    RETURN source;
END
$$;

-- At most 2,048 bytes that stand for a text: all of it, or 32 pieces from end to end.
CREATE FUNCTION turnlog._sample_of(bytes bytea) RETURNS bytea
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    stride int := length(bytes) / 32;
BEGIN
    IF length(bytes) <= 2048 THEN
        RETURN bytes;
    END IF;
    -- Each piece lies elsewhere within its stride, or lines of one length could always show the same columns.
    RETURN (SELECT string_agg(substr(bytes, n * stride + 1 + (n * 7919) % (stride - 63), 64), '')
            FROM generate_series(0, 31) AS n);
END
$$;

-- The top four bits of a byte tell its class in UTF-8, so bit strings classify a whole sample at once, with no loop
-- or pattern. Each string below has the top bit of a byte set if that byte is of the class.
CREATE FUNCTION turnlog._mix_of_text(words text) RETURNS turnlog.mix
LANGUAGE plpgsql STABLE AS $$
DECLARE
    bytes bytea := convert_to(words, 'UTF8');
    sample bytea := turnlog._sample_of(bytes);
    scale double precision := length(bytes) / greatest(length(sample), 1)::double precision;
    bits varbit := ('x' || encode(sample, 'hex'))::varbit;
    tops varbit := substring(('x' || repeat('80', 2048))::bit(16384) FOR length(bits));
    letters varbit := tops & ~bits & (bits << 1);  -- 0x40 to 0x7F
    capitals varbit := letters & ~(bits << 2);     -- 0x40 to 0x5F
    others varbit := tops & ~bits & ~letters;      -- below 0x40
    digits varbit := others & (bits << 3);         -- 0x30 to 0x3F
    marks varbit := others & ~digits & ((bits << 4) | (bits << 5) | (bits << 6) | (bits << 7)); -- 0x21 to 0x2F
BEGIN
    RETURN ROW(
        ceil(scale * (0.8 * bit_count(letters & ~(letters >> 8)) + 0.04 * bit_count(letters) -- a word, and its length
                      + 0.21 * bit_count(capitals) + 0.65 * bit_count(marks)
                      + 0.14 * bit_count(others # digits # marks))),
        -- A token ends where digits begin or end. A capital within a word is the sign of an id.
        scale * (1.02 * bit_count(digits) + 0.2 * bit_count(digits # (digits << 8))
                 + 2.1 * bit_count((letters # capitals) & (capitals << 8))),
        scale * 0.95 * bit_count(tops & bits & ~(bits << 1)), -- the bytes of a character after its first
        0, 0)::turnlog.mix;
END
$$;

-- Items of a request that hold no image or file. A model reads what a signature stands for, and not its base64.
CREATE FUNCTION turnlog._mix_of(items text) RETURNS turnlog.mix
LANGUAGE plpgsql STABLE AS $$
DECLARE
    rest text := items;
    opaque int := 0;
    quotes int;
    mix turnlog.mix;
BEGIN
    IF strpos(items, 'ignature"') > 0 OR strpos(items, 'crypted_content"') > 0 OR strpos(items, '"redacted') > 0 THEN
        rest := regexp_replace(items COLLATE "C",
            '(?:ignature|crypted_content|redactedContent|redacted_thinking", ?"data)": ?"[-\w+/=]*"', '', 'g');
        opaque := (octet_length(items) - octet_length(rest)) / 5;
    END IF;
    IF strpos(rest, '\') > 0 THEN
        rest := turnlog._unescaped(rest);
    END IF;
    mix := turnlog._mix_of_text(rest);
    -- For each quote, a message's keys and brackets have added about this much to the other kinds.
    quotes := octet_length(rest) - octet_length(replace(rest, '"', ''));
    RETURN ROW(greatest(mix.words - 1.6 * quotes, 0), greatest(mix.digits - 0.5 * quotes, 0), mix.wide, opaque,
               2 * quotes)::turnlog.mix;
END
$$;

-- What a message with images or files amounts to. The log keeps it, since finding it out means parsing megabytes.
CREATE TYPE turnlog.bulk AS (mix turnlog.mix, images int, documents int, bytes bigint);

-- An image costs the same whatever its size, since providers scale it down. A text file costs what its words do.
-- A model gets each page of a PDF as an image and as text.
CREATE FUNCTION turnlog._media_tokens(m turnlog.media) RETURNS int
LANGUAGE sql STABLE
RETURN CASE WHEN (m).text IS NOT NULL THEN 0 WHEN (m).type = 'image' THEN 1600 ELSE greatest(
    1600 + coalesce(octet_length((m).url), 0) / 400,
    CASE WHEN turnlog._media_type((m).url) = 'application/pdf'
         THEN (1600 + 1500) * least(turnlog._pdf_pages((m).url), 10000) END) END;

CREATE FUNCTION turnlog._bulk_of(parts turnlog.part[]) RETURNS turnlog.bulk
LANGUAGE plpgsql STABLE AS $$
DECLARE
    envelope CONSTANT int := 24; -- tokens around a part
    bulk turnlog.bulk := ROW(ROW(0, 0, 0, 0, 0), 0, 0, 0);
    part turnlog.part;
    m turnlog.media;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        CONTINUE WHEN part.kind = 'void';
        bulk.mix := turnlog._plus(turnlog._plus(bulk.mix, ROW(0, 0, 0, 0, envelope)::turnlog.mix), turnlog._mix_of(
            coalesce(CASE WHEN part.media IS NULL THEN part.raw::text END, concat(part.text, part.output, part.id))));
        FOREACH m IN ARRAY coalesce(part.media, '{}') LOOP
            bulk.mix := turnlog._plus(turnlog._plus(bulk.mix, turnlog._mix_of_text(coalesce(m.text, ''))),
                                      ROW(0, 0, 0, turnlog._media_tokens(m), 0)::turnlog.mix);
            bulk.images := bulk.images + (m.type = 'image')::int;
            bulk.documents := bulk.documents + (m.type = 'file')::int;
            bulk.bytes := bulk.bytes + coalesce(octet_length(coalesce(m.url, m.text)), 0);
        END LOOP;
    END LOOP;
    RETURN bulk;
END
$$;

-- What trace_events.bulk holds.
CREATE FUNCTION turnlog._kept_bulk(parts turnlog.part[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_jsonb(turnlog._bulk_of(parts));
END
$$;

-- A stored message's bulk. One from before revision 0003 has none until it is rebuilt.
CREATE FUNCTION turnlog._stored_bulk(kept jsonb, format text, data json) RETURNS turnlog.bulk
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN kept IS NOT NULL THEN jsonb_populate_record(NULL::turnlog.bulk, kept)
                ELSE turnlog._bulk_of((turnlog._read_message(format, data, NULL)).parts) END;
END
$$;
