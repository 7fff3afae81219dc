package Regent::Test::Model::Host;

use v5.26;
use warnings;
use experimental 'signatures';

# A modelled database server, and its replication.
#
# A transaction is { id, gtid, origin, number }; the id stands for its rows, and is unique even where a reset has a GTID
# used twice. A binlog is a list of them. A position is a file and a count of all that comes before. Each start begins a
# new file, and `files` has the time at which each began and the count at which it ended.
# A rewind's transaction has `changes`, and `purged` has those that count as executed and are in no binlog.

use List::Util qw(any first max);
use Scalar::Util 'weaken';

sub place ($file, $count) { return { file => sprintf('bin.%06d', $file), pos => 4 + 100 * $count } }
sub count ($position)     { return ($position->{pos} - 4) / 100 }
sub file  ($position)     { return 0 + ($position->{file} =~ s/\D//gr) }

sub new ($class, $world, $number, %more) {
    my $self = bless {
        world           => $world,
        id              => "192.0.2.$number:3306",
        ip              => "192.0.2.$number",
        server_id       => $number,
        uuid            => sprintf('%036d', $number),
        state           => 'up',
        started_at      => 1,
        boot_id         => 1,
        flush_at_commit => 1,
        files           => [{ born => 1 }],
        map({ $_ => 1 } qw(ssh read_only)),
        map({ $_ => 0 } qw(sessions number opened semisync)),
        map({ $_ => [] } qw(binlog purged waiting)),
        map({ $_ => {} } qw(rows executed)),
        %more
    }, $class;
    weaken $self->{world};
    return $self;
}

sub end ($self) { return place(scalar $self->{files}->@*, scalar $self->{binlog}->@*) }

sub size_of ($self, $file) { return ($self->{files}[$file - 1] // return -1)->{end} // scalar $self->{binlog}->@* }

sub is_mariadb ($self) { return $self->{world}->flavor eq 'mariadb' }

sub history ($self) { return ($self->{purged}->@*, $self->{binlog}->@*) }

sub gtids ($self) { return $self->{gtids} //= $self->text_of([$self->history]) }

sub changes_of ($transaction) {
    return ($transaction->{changes} // [{ row => $transaction->{id}, kind => 'insert' }])->@*;
}

sub text_of ($self, $transactions) {
    return '' if !$self->{world}->gtid && !$self->is_mariadb;
    my %highest = map { $_->{origin} => $_->{number} } @$transactions;
    return join ',',
        map { $self->is_mariadb ? "0-$_-$highest{$_}" : sprintf '%036d:1-%d', $_, $highest{$_} } sort keys %highest;
}

sub gtid_of ($self, $transaction) { return $self->text_of([$transaction]) =~ s/:1-/:/r }

sub follow ($self, $source, %channel) {
    my $start = $channel{position};
    $self->{channel} = {
        host => $source->{ip},
        port => 3306,
        user => 'repl',
        %channel{ grep { $_ ne 'position' } keys %channel },
        source => $source,
        relay  => [],
        file   => $start && file($start),
        map { $_ => $start && count($start) } qw(first received executed)
    };
    weaken $self->{channel}{source};
    return $self->{channel};
}

sub source_in_reach ($self) {
    my $channel = $self->{channel};
    return if !$channel || !$channel->{receiving} || $channel->{user} ne 'repl' || $self->{state} ne 'up';
    my $source = $channel->{source};
    return $source->{state} eq 'up' && $self->{world}->is_linked($self->{id}, $source->{id}) ? $source : ();
}

sub is_flowing ($self, $source) {
    return ($self->source_in_reach // 0) == $source && ($self->{channel}{session} // 0) == $source->{started_at};
}

sub ackers ($self) {
    return grep { $_->is_acknowledging && $_->is_flowing($self) } $self->{world}->hosts->@*;
}

# The setting counts from when the receiver connects.
sub is_acknowledging ($self) { return $self->{acknowledges} && ($self->{channel} // {})->{connected_as_acker} ? 1 : 0 }

sub commit ($self, $transaction) {
    return
        if $self->{executed}{ $transaction->{gtid} }
        && ($self->{world}->gtid && !$self->is_mariadb || $self->{channel}{skips_known});
    for my $change (changes_of($transaction)) {
        my $is_right =
            $change->{kind} eq 'insert' ? !$self->{rows}{ $change->{row} }++ : delete $self->{rows}{ $change->{row} };
        $self->{world}->violate('no divergence', "$self->{id} applied $transaction->{gtid} twice") if !$is_right;
    }
    $self->{executed}{ $transaction->{gtid} } = 1;
    delete $self->{gtids};
    return push $self->{binlog}->@*, $transaction;
}

sub replicate ($self) {
    my $channel = $self->{channel};
    my $source  = $self->source_in_reach;
    if ($source && ($self->is_flowing($source) || $self->_connect($source))) {
        push $channel->{relay}->@*, $source->{binlog}[$channel->{received}++]
            while $channel->{received} < $source->{binlog}->@* && rand() < $self->{pace};
        $self->_follow_rotations($source);
    }
    return if ($self->{locked_until} // 0) > $self->{world}->now;
    while ($channel->{applying} && ($channel->{executed} // 0) < ($channel->{received} // 0) && rand() < 0.8) {
        my $transaction = $channel->{relay}[$channel->{executed}++ - $channel->{first}];

        # A server skips events that carry its own id.
        $self->commit($transaction) if $transaction->{origin} != ($self->{borrowed_id} // $self->{server_id});
    }
    return;
}

sub _follow_rotations ($self, $source) {
    my $channel = $self->{channel};
    while ($channel->{file} < $source->{files}->@* && $channel->{received} >= $source->size_of($channel->{file})) {
        $channel->{ends}{ $channel->{file} } = $source->size_of($channel->{file});
        $channel->{file}++;
    }
    return $channel->{born} = $source->{files}[$channel->{file} - 1]{born};
}

# $what is `received` or `executed`.
sub place_in_source ($self, $what) {
    my $channel = $self->{channel};
    my ($count, $ends) = ($channel->{$what} // return, $channel->{ends} // {});
    return place((first { $count < $ends->{$_} } sort keys %$ends) // $channel->{file}, $count);
}

# A source turns away a replica that asks for what its binlog does not have.
sub _connect ($self, $source) {
    my ($channel, $binlog) = ($self->{channel}, $source->{binlog});
    my @held = ($self->history, $channel->{relay}->@*);
    my $is_beyond =
        $channel->{by_gtid}
        ? any { $_->{origin} == $source->{server_id} && !$source->{executed}{ $_->{gtid} } } @held
        : $channel->{received} > $source->size_of($channel->{file});
    my %is_held   = map { $_->{gtid} => 1 } @held;
    my $is_purged = $channel->{by_gtid} && any { !$is_held{ $_->{gtid} } } $source->{purged}->@*;
    if ($is_beyond || $is_purged) {
        @$channel{qw(receiving error)} = (0, 1236);
        return 0;
    }
    if (!defined $channel->{received} || $channel->{by_gtid} && $channel->{is_adrift}) {
        my $start = (first { !$self->{executed}{ $binlog->[$_]{gtid} } } 0 .. $#$binlog) // @$binlog;
        @$channel{qw(first received executed relay)} = (($start) x 3, []);
    }
    @$channel{qw(file ends)}                  = (1, {}) if $channel->{by_gtid};
    @$channel{qw(session connected_as_acker)} = ($source->{started_at}, $self->{acknowledges});
    $self->_follow_rotations($source);
    delete @$channel{qw(is_adrift error hides_received)};
    return 1;
}

# A commit is acknowledged at once, or when an acker has received it.
sub serve ($self) {
    my ($world, $waiting) = @$self{qw(world waiting)};
    my $is_held_up = max(map { $_ // 0 } @$self{qw(locked_until clients_from)}) > $world->now;
    if (!$self->{read_only} && @$waiting < 2 && !$world->is_quiet && !$is_held_up && rand() < 0.5) {
        $self->commit($self->new_transaction);
        push @$waiting, $self->{binlog}->$#*;
    }
    while (@$waiting) {
        my $index = $waiting->[0];
        last if $self->{semisync} && !any { $_->{channel}{received} > $index } $self->ackers;
        $world->acknowledge($self, $self->{binlog}[shift @$waiting]);
    }
    return;
}

sub new_transaction ($self) {
    my $latest = first { $self->is_mariadb || $_->{origin} == $self->{server_id} } reverse $self->history;
    my $number = 1 + ($latest ? $latest->{number} : 0);
    return {
        id     => ++$self->{world}{writes},
        time   => int $self->{world}->now,
        origin => $self->{server_id},
        number => $number,
        gtid   => "$self->{server_id}:$number"
    };
}

sub open_for_writes ($self) {
    $self->{opened} = ++$self->{world}{openings} if $self->{read_only};
    return $self->{read_only} = 0;
}

sub stop ($self, %how) {
    return if $self->{state} eq 'dead';
    @$self{qw(state lock waiting)} = ('dead', undef, []);
    $self->{files}[-1]{is_closed} = $how{cleanly};
    delete @$self{qw(acting unfinished locked_until borrowed_id)};
    return $self->{sessions}++;
}

# Keeps only the first transactions, as a restore does, or a power cut without sync_binlog.
sub cut_back_to ($self, $count) {
    for my $lost (splice $self->{binlog}->@*, $count) {
        delete $self->{rows}{ $lost->{id} };
        delete $self->{executed}{ $lost->{gtid} };
    }
    return delete $self->{gtids};
}

sub reset_binlog ($self) {
    @$self{qw(binlog purged executed gtids files)} = ([], [], {}, undef, [{ born => int $self->{world}->now }]);
    return;
}

# As a rule it starts read-only, with the source side of semi-sync off, and replicating.
sub start ($self) {
    $self->{state} = 'up' if $self->{state} eq 'frozen';
    return                if $self->{state} ne 'dead';
    @$self{qw(state read_only semisync)} = ('up', $self->{boots_writable} ? 0 : 1, 0);
    $self->{acknowledges}                = 0                       if $self->{forgets_acking};
    $self->{clients_from}                = $self->{world}->now + 4 if $self->{boots_writable};
    $self->{started_at}                  = max $self->{started_at} + 1, int $self->{world}->now;
    $self->{files}[-1]{end}              = $self->{binlog}->@*;
    push $self->{files}->@*, { born => int $self->{world}->now };

    my $channel = $self->{channel} // return;
    delete @$channel{qw(session on_feed error)};
    $channel->{is_adrift}             = 1;
    $channel->{hides_received}        = $self->is_mariadb && $channel->{by_gtid};
    @$channel{qw(receiving applying)} = (0, 0);
    return $self->{skips_start} || $self->start_threads(qw(receiving applying));
}

# With both threads stopped, MariaDB discards the relay log of a channel that uses GTIDs.
sub start_threads ($self, @threads) {
    my $channel = $self->{channel};
    if ($self->is_mariadb && $channel->{by_gtid} && !$channel->{receiving} && !$channel->{applying}) {
        @$channel{qw(first received relay hides_received)} = ($channel->{executed}, $channel->{executed}, []);
    }
    $channel->{$_} = 1 for @threads;
    return delete $channel->{error};
}

sub stop_threads ($self, @threads) {
    $self->{channel}{$_} = 0 for @threads;
    return $self->{channel}{receiving} || delete $self->{channel}{session};
}

1;
