package Regent::Node::Prefetch;

use v5.26;
use warnings;
use experimental 'signatures';

# Reads ahead of a replica's applier: it follows the relay log, and reads the rows that are about to be changed,
# on several read-only sessions, so that they are cached when the applier needs them. While the disk is fast, it stands aside.

use IO::Select;
use List::Util                  qw(all first min);
use Time::HiRes                 qw(CLOCK_MONOTONIC clock_gettime sleep);
use Regent::Node::Binlog::Event qw(HEADER QUERY TABLE_MAP);
use Regent::Node::Binlog::File;
use Regent::Node::Binlog::Literal 'literal_of';
use Regent::Node::Binlog::Rows qw(kind_of rows_of table_map);
use Regent::Node::Prefetch::Gauge;
use Regent::Node::Prefetch::Statement;
use Regent::Position::File qw(next_file position reaches);
use Regent::Util::Error 'fail';

# More rows ahead than this would push the first ones out of a small cache again.
use constant { MOST_AHEAD => 3000, BATCH => 25, LOOK_SECONDS => 0.05, REPORT_SECONDS => 10, LARGEST_EVENT => 100_000 };
use constant { CONNECTIONS => 4, SECONDS_AHEAD => 3, IDLE_SECONDS => 0.25 };

# %options: server (a Regent::Node::LocalServer), channel, connections, seconds (ahead), until_idle, say; is_over, a sub;
# is_wary, to read nothing until the disk has proved slow.
sub run ($class, %options) {
    my $self =
        bless { %options, ahead => [], count => { map { $_ => 0 } qw(rows statements skipped overtaken aside) } },
        $class;
    $self->{connections} //= CONNECTIONS;
    $self->{seconds}     //= SECONDS_AHEAD;
    local @SIG{qw(INT TERM)} = (sub { $self->{stopping} = 1 }) x 2;
    local $SIG{PIPE} = 'IGNORE';
    $self->{server}->keep_session;
    my $gauge       = Regent::Node::Prefetch::Gauge->new(!$self->{is_wary});
    my $reported_at = _now();

    until ($self->{stopping} || $self->{is_over} && $self->{is_over}->()) {
        if (!$self->_look_at_applier) {
            last if $self->{until_idle};
            sleep IDLE_SECONDS;
            next;
        }
        $reported_at = $self->_report if _now() > $reported_at + REPORT_SECONDS;
        $gauge->is_slow ? $self->_read_for(LOOK_SECONDS) : $self->_stand_aside;
        $gauge->measure($self->{server});
    }
    return $self->_report;
}

sub _read_for ($self, $seconds) {
    my $readers  = $self->{readers} //= [map { $self->{server}->open_session } 1 .. $self->{connections}];
    my $deadline = _now() + $seconds;
    while (_now() < $deadline) {
        my $reader = first { $_->is_free } @$readers;
        if (!$reader) {
            IO::Select->new(map { $_->handle } @$readers)->can_read(LOOK_SECONDS);
        }
        elsif (my @reads = $self->_next_reads) {
            $reader->submit(join '', map { "$_;\n" } @reads);
        }
        else { sleep LOOK_SECONDS / 2 }
    }
    return;
}

sub _stand_aside ($self) {
    delete $self->{place};
    $self->{count}{aside} += LOOK_SECONDS;
    return sleep LOOK_SECONDS;
}

sub _now () { return clock_gettime(CLOCK_MONOTONIC) }

sub _report ($self) {
    my $count = $self->{count};
    $self->{say}->(
        "$count->{rows} rows and $count->{statements} statements read ahead, $count->{skipped} events skipped,"
            . " overtaken by the applier $count->{overtaken} times"
            . sprintf ', stood aside for %.1f s',
        $count->{aside}
    );
    return _now();
}

sub _look_at_applier ($self) {
    my $channel = (first { $_->{applier} && $_->{name} eq ($self->{channel} // $_->{name}) } $self->{server}->channels)
        // fail(refused => 'this server has no such replication channel');
    my $applier = $channel->{applier};
    return 0 if reaches($channel->{executed}, $channel->{received});
    shift $self->{ahead}->@* while $self->{ahead}->@* && reaches($applier, $self->{ahead}[0]{place});
    return 1 if $self->{place} && reaches($self->{place}, $applier) && -e "$channel->{directory}/$self->{place}{file}";

    $self->{count}{overtaken}++ if $self->{place};
    @$self{qw(directory place file ahead)} = ($channel->{directory}, {%$applier}, undef, []);
    return 1;
}

sub _next_reads ($self) {
    my ($ahead, @reads) = ($self->{ahead});
    for (1 .. 40 * BATCH) {
        last
            if @reads >= BATCH
            || @$ahead >= MOST_AHEAD
            || @$ahead && $ahead->[-1]{time} > $ahead->[0]{time} + $self->{seconds};
        my ($type, $time, $body) = $self->_next_event or last;
        my @new = defined $body ? eval { $self->_reads_for($type, $body) } : ();
        $self->{count}{skipped}++ if defined $body ? $@ : _is_change($type);
        push @$ahead, ({ place => { $self->{place}->%* }, time => $time }) x @new;
        push @reads, @new;
    }
    return @reads;
}

# Returns the type, the time, and for the events that matter the body.
sub _next_event ($self) {
    my $place = $self->{place};
    my $file  = $self->{file} //= $self->_open($place->{file}) // return;
    my $event = $file->event_at($place->{pos});
    if (!$event || !$file->is_whole($event)) {
        my $has_successor = -e "$self->{directory}/" . next_file($place->{file});
        %$place = position(next_file($place->{file}), 4)->%* if $has_successor && (-s $file->path // 0) <= $file->size;
        delete $self->{file};
        return $has_successor ? (0, 0) : ();
    }
    $file->damaged($place->{pos}, 'no event starts there') if $event->{length} < HEADER;
    $place->{pos} += $event->{length};
    my $type = $event->{type};
    return ($type, 0)
        if $type != QUERY && $type != TABLE_MAP && !_is_change($type)
        || $event->{length} > LARGEST_EVENT;
    my $bytes = $file->contents($event);
    return ($type, unpack('V', $bytes), substr $bytes, HEADER, $file->checksum_matches($event) ? -4 : length $bytes);
}

sub _open ($self, $name) {
    my $file = eval { Regent::Node::Binlog::File->new("$self->{directory}/$name") } // return;    # purged meanwhile
    $file->first_event;
    return $file;
}

sub _reads_for ($self, $type, $body) {
    if ($type == TABLE_MAP) {
        my ($id, $table) = ($self->{parsed}{$body} //= [table_map($body)])->@*;
        @$self{qw(parsed tables)} = ({}, {}) if keys $self->{parsed}->%* > 10_000;
        $self->{tables}{$id} = $table;
        return;
    }
    return $self->_statement_read($body) if $type == QUERY;

    my $table = $self->{tables}{ substr $body, 0, 6 } // die "no table map\n";
    my $facts = $self->_describe(@$table{qw(schema name)});
    my @key   = $facts->{key}->@* or die "no primary key\n";
    my @rows  = grep {
        my $row = $_;
        all { defined $row->{$_} } @key
        } map { _key_of($_->[0], $table, $facts) } rows_of($type, $body, $table)->{rows}->@*
        or die "a key of another type\n";
    $self->{count}{rows} += @rows;
    return map {
        my $row = $_;
        _read($facts, join ' AND ', map { "$facts->{names}[$_] = $row->{$_}" } @key)
    } @rows;
}

sub _is_change ($type) { return (kind_of($type) // 'insert') ne 'insert' }

# Gives { column number => literal }.
sub _key_of ($image, $table, $facts) {
    my @numbers = grep { defined $image->{values}[$_] } $facts->{key}->@*;
    return { map { $_ => scalar literal_of($table->{columns}[$_], $image->{values}[$_], $facts->{is_unsigned}[$_]) }
            @numbers };
}

sub _statement_read ($self, $body) {
    my ($schema_length, $status_length) = unpack 'x8 C x2 v', $body;
    my ($default, $sql) = unpack 'x' . (13 + $status_length) . " a$schema_length x a*", $body;
    $self->{described} = {} if $sql =~ /\A\s*(?:ALTER|CREATE|DROP|RENAME)\b/i;
    return if $sql !~ m{\A(?:\s|/\*.*?\*/)*(?:UPDATE|DELETE)\b}si;
    my ($schema, $name, $condition) = Regent::Node::Prefetch::Statement::parse($sql) or die "not plain\n";
    my $read = _read($self->_describe($schema // $default, $name), $condition);
    $self->{count}{statements}++;
    return $read;
}

# Some columns are asked for, or an index alone would answer.
sub _read ($facts, $condition) {
    return
        "DO (SELECT COUNT(CONCAT_WS('', $facts->{sample})) FROM (SELECT $facts->{sample} FROM $facts->{table} WHERE $condition LIMIT 1000) AS ahead)";
}

sub _describe ($self, $schema, $name) {
    return $self->{described}{"$schema\0$name"} //= do {
        my ($in_schema, $named) = map { q{CONVERT(x'} . unpack('H*', $_) . q{' USING utf8)} } $schema, $name;
        my @columns =
            $self->{server}
            ->rows('SELECT column_name AS name, column_type AS type, column_key AS kind FROM information_schema.columns'
                . " WHERE table_schema = $in_schema AND table_name = $named ORDER BY ordinal_position")
            or die "no such table\n";
        my @names = map { _quoted($_->{name}) } @columns;
        +{
            table       => _quoted($schema) . '.' . _quoted($name),
            names       => \@names,
            sample      => join(', ', @names[0 .. min $#names, 7]),
            key         => [grep { $columns[$_]{kind} eq 'PRI' } 0 .. $#columns],
            is_unsigned => [map { scalar($_->{type} =~ /unsigned/) } @columns],
        };
    };
}

sub _quoted ($name) { return '`' . $name =~ s/`/``/gr . '`' }

1;
