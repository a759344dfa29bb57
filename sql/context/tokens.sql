-- How many tokens a text or a file makes, before any model has said so. The prices are those of the costliest of three
-- tokenizers (Mistral's two and SmolLM2's), so that a kind of text that no report has covered yet cannot overflow.

-- Tokens by kind. Tokenizers agree closely on words, and differ severalfold on the rest; see rates.sql.
CREATE TYPE turnlog.mix AS (
    words  bigint, -- Latin letters, punctuation and spaces
    digits bigint, -- numbers and ids
    wide   bigint, -- most other scripts
    rare   bigint, -- emoji, and the scripts from U+1000 to U+1FFF, which a tokenizer may spell byte by byte
    opaque bigint, -- images, files and encrypted reasoning
    markup bigint  -- the keys and brackets of JSON, for which each model has a template of its own
);

-- What one estimated token of each kind counts as.
CREATE TYPE turnlog.rates AS (words real, digits real, wide real, rare real, opaque real, markup real);

CREATE FUNCTION turnlog._plus(one turnlog.mix, other turnlog.mix) RETURNS turnlog.mix
LANGUAGE sql IMMUTABLE
RETURN ROW((one).words + (other).words, (one).digits + (other).digits, (one).wide + (other).wide,
           (one).rare + (other).rare, (one).opaque + (other).opaque, (one).markup + (other).markup)::turnlog.mix;

CREATE FUNCTION turnlog._tokens_at(mix turnlog.mix, rates turnlog.rates) RETURNS double precision
LANGUAGE sql IMMUTABLE
RETURN (mix).words * (rates).words + (mix).digits * (rates).digits + (mix).wide * (rates).wide
     + (mix).rare * (rates).rare + (mix).opaque * (rates).opaque + (mix).markup * (rates).markup;

-- JSON text with each escape as one character of its kind, so that the quotes that are left are markup.
CREATE FUNCTION turnlog._unescaped(source text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    source := replace(replace(replace(source, '\\', '/'), '\"', '#'), '\n', '.');
    IF strpos(source, '\u0') > 0 THEN
        source := regexp_replace(source COLLATE "C", '\\u00[0-7][0-9a-fA-F]', '<', 'g');
        source := regexp_replace(source COLLATE "C", '\\u0[0-7][0-9a-fA-F]{2}', U&'\0434', 'g');
    END IF;
    IF strpos(source, '\u') > 0 THEN
        source := regexp_replace(source COLLATE "C", '\\u[dD][89abAB]..\\u[dD]...', U&'\+01F600', 'g');
        source := regexp_replace(source COLLATE "C", '\\u1[0-9a-fA-F]{3}', U&'\1200', 'g');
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

-- The bits of a byte tell its class in UTF-8, so bit strings classify a whole sample at once, with no loop
-- or pattern. Each string below has the top bit of a byte set if that byte is of the class.
CREATE FUNCTION turnlog._mix_of_text(words text) RETURNS turnlog.mix
LANGUAGE plpgsql STABLE AS $$
DECLARE
    bytes bytea := convert_to(words, 'UTF8');
    sample bytea := turnlog._sample_of(bytes);
    scale double precision := length(bytes) / greatest(length(sample), 1)::double precision;
    bits varbit := ('x' || encode(sample, 'hex'))::varbit;
    tops varbit := substring(('x' || repeat('80', 2048))::bit(16384) FOR length(bits));
    bit_2 varbit := bits << 2;
    bit_4 varbit := bits << 4;
    bit_5 varbit := bits << 5;
    bit_6 varbit := bits << 6;
    bit_7 varbit := bits << 7;
    beyond_ascii varbit := tops & bits;
    letters varbit := (tops # beyond_ascii) & (bits << 1);  -- 0x40 to 0x7F
    small varbit := letters & bit_2;                        -- 0x60 to 0x7F
    capitals varbit := letters # small;
    others varbit := tops # beyond_ascii # letters;         -- below 0x40
    digits varbit := others & (bits << 3);                  -- 0x30 to 0x3F
    marks varbit := (others # digits) & (bit_4 | bit_5 | bit_6 | bit_7); -- 0x21 to 0x2F
    -- Not those that end in 01 (a, e, i, m, q, u, y), nor in 1111 (o and the underscore).
    consonants varbit := letters & ~(bit_7 & (~bit_6 | (bit_4 & bit_5)));
    pairs varbit := consonants & (consonants << 8) & ~(small # (small << 8)); -- two of one case
    changes varbit := (bits # (bits << 8)) | (bits # (bits << 16)); -- none within a run of one letter, such as xxx
    triples varbit := pairs & (pairs << 8) & ((changes << 4) | (changes << 5) | (changes << 6) | (changes << 7));
    wide double precision := 0;
    rare double precision := 0;
    long varbit; -- the first of three or four bytes
    of_four int;
    of_three int; -- those that begin with 0xE1
BEGIN
    IF bit_count(beyond_ascii) > 0 THEN
        long := beyond_ascii & (bits << 1) & bit_2;
        of_four := bit_count(long & (bits << 3));
        of_three := bit_count(long & bit_7 & ~((bits << 3) | bit_4 | bit_5 | bit_6));
        rare := 4 * of_four + 3.15 * of_three;
        -- The bytes of a character after its first.
        wide := 0.95 * greatest(bit_count(beyond_ascii & ~(bits << 1)) - 3 * of_four - 2 * of_three, 0);
    END IF;
    RETURN ROW(
        ceil(scale * (0.7 * bit_count(letters & ~(letters >> 8)) + 0.04 * bit_count(letters) -- a word, and its length
                      -- Three consonants in a row are scarce in words that a tokenizer knows, and common in random ones.
                      + 2.8 * bit_count(triples) - 1.2 * bit_count(triples & (triples << 8))
                      + 0.18 * bit_count(capitals) + 0.65 * bit_count(marks)
                      + 0.14 * bit_count(others # digits # marks))),
        -- A token ends where digits begin or end. A capital within a word is the sign of an id.
        scale * (1.02 * bit_count(digits) + 0.2 * bit_count(digits # (digits << 8))
                 + 1.7 * bit_count(small & (capitals << 8))),
        scale * wide, scale * rare, 0, 0)::turnlog.mix;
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
    RETURN ROW(greatest(mix.words - 1.6 * quotes, 0), greatest(mix.digits - 0.5 * quotes, 0), mix.wide, mix.rare,
               opaque, 2 * quotes)::turnlog.mix;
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
    envelope CONSTANT turnlog.mix := ROW(0, 0, 0, 0, 0, 24); -- tokens around a part
    bulk turnlog.bulk := ROW(ROW(0, 0, 0, 0, 0, 0), 0, 0, 0);
    part turnlog.part;
    m turnlog.media;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        CONTINUE WHEN part.kind = 'void';
        bulk.mix := turnlog._plus(turnlog._plus(bulk.mix, envelope), turnlog._mix_of(
            coalesce(CASE WHEN part.media IS NULL THEN part.raw::text END, concat(part.text, part.output, part.id))));
        FOREACH m IN ARRAY coalesce(part.media, '{}') LOOP
            bulk.mix := turnlog._plus(turnlog._plus(bulk.mix, turnlog._mix_of_text(coalesce(m.text, ''))),
                                      ROW(0, 0, 0, 0, turnlog._media_tokens(m), 0)::turnlog.mix);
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
