package Regent::Operation::Part::Freeze;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Cuts the replicas off from a failed primary, and keeps them so.

use parent 'Regent::Operation::Part';

use List::Util 'any';
use Regent::Decide::Containment qw(outdated_histories past_the_cut progress_of);
use Regent::Decide::SemiSync 'waits_for_own_acks';
use Regent::Decide::Topology   qw(followers row_of source_of);
use Regent::Observe::Histories qw(binlog_births survey_relay_logs);
use Regent::Position::File 'compare_positions';
use Regent::Util::Async qw(background now settle_all value_within within);
use Regent::Util::Error qw(error_kind error_text);

# `failures` says why a replica is not frozen; `since` is when the others were. `obstacles` is a search begun earlier.
use Class::Tiny qw(since obstacles), { failures => sub { {} } };

use constant { FREEZE_SECONDS => 3, PARK_SECONDS => 0.25, FRESH_SECONDS => 0.5 };

# For what would keep a replica from applying. It can run while the old primary's host is being asked.
sub search_for_obstacles ($cluster, $snapshot, $primary_id) {
    my $ask = sub ($id) {
        value_within(1, $cluster->server($id)->obstacle)->transform(done => sub ($text) { ($id => $text) });
    };
    return {
        at    => now,
        found => background(Future->needs_all(map { $ask->($_->{id}) } followers($snapshot, $primary_id)))
    };
}

async sub freeze ($self, $snapshot) {
    my ($record, $replicas) = ($self->record, $self->operation->replicas);
    my @rows  = grep { $_->{channel} } map { row_of($snapshot, $_) } $record->{replicas}->@*;
    my $hangs = $record->{diagnosis}{name} ne 'crashed';
    my @stops = map {
        $replicas->get($_->{id})->freeze(
            $_->{channel},
            source_hangs   => $hangs,
            waits_for_acks => waits_for_own_acks($_),
            sealed         => $_->{sealed} && $_->{flavor} eq 'mariadb'
        )
    } @rows;
    my @errors = await settle_all(map { within(FREEZE_SECONDS, $_, 'it was not frozen') } @stops);
    $self->failures({ map { $rows[$_]{id} => error_text($errors[$_]) } grep { $errors[$_] } 0 .. $#rows });
    $self->since(now);

    my @binlog = (directories => $record->{host}{directories}, server_id => $record->{source_id});
    $self->{births} =
        $record->{host}{reachable}
        ? background(binlog_births($self->cluster, $record->{primary}, \@rows, @binlog))
        : Future->done([]);
    return;
}

# Resolves to a snapshot in which a replica that is not frozen counts as unreachable.
async sub look ($self) {
    my ($old, $operation) = ($self->record->{primary}, $self->operation);
    my $search = delete $self->{obstacles};
    $search = search_for_obstacles($self->cluster, $operation->snapshot, $old)
        if !$search || now > $search->{at} + FRESH_SECONDS;
    my $snapshot  = await $self->cluster->snapshot(quick => 1, skip => $old);
    my %obstacles = await $search->{found};
    row_of($snapshot, $_)->{obstacle} = $obstacles{$_} for keys %obstacles;
    await survey_relay_logs($self->cluster, $snapshot, $old);
    my @frozen;

    for my $row (grep { source_of($_) eq $old } $snapshot->{servers}->@*) {
        if (my $trouble = $self->_trouble_with($row)) {
            @$row{qw(state error locked channel)} = ('down', $trouble, 0, undef);
            next;
        }
        push @frozen, $operation->replicas->get($row->{id});
        $frozen[-1]->hold($row);
    }
    $operation->rescue->replicas(\@frozen);
    return $snapshot;
}

sub _trouble_with ($self, $row) {
    my $is_part = any { $_ eq $row->{id} } $self->record->{replicas}->@*;
    return $self->failures->{ $row->{id} } if $self->failures->{ $row->{id} };
    return $is_part && $row->{channel}{receiver} eq 'stopped' ? undef : 'it was not frozen';
}

# Compares the histories of the frozen replicas and of the old primary's binlog, and marks those of an earlier one.
# Resolves to whether the winner has only now turned out to be among them.
async sub find_stranded ($self) {
    my ($record, $memory) = ($self->record, $self->cluster->memory);
    my @replicas  = $self->operation->rescue->replicas->@*;
    my @births    = ((await $self->{births})->@*, await Future->needs_all(map { $_->birth } @replicas));
    my $was_known = $memory->data->{stranded}{ $record->{winner} };
    $memory->mark(stranded => $_, { at => progress_of($self->operation->replicas->get($_)->row) })
        for grep { !$memory->data->{stranded}{$_} } outdated_histories(@births);

    my $stranded    = $memory->data->{stranded};
    my $is_stranded = $stranded->{ $record->{winner} };
    my @foreign     = grep { !$stranded->{$_} != !$is_stranded } keys $record->{channels}->%*;
    my $past        = $record->{past_the_cut} // {};
    push @foreign, $past->{ $record->{winner} }
        ? grep { !$past->{$_} } keys $record->{channels}->%*
        : grep { $past->{$_} eq 'apart' } keys %$past;
    $record->{foreign} = { map { $_ => 1 } @foreign };
    $record->{host}->@{qw(binlog replaced)} = (0, 1) if $is_stranded && $was_known;
    return $is_stranded && !$was_known;
}

# For a primary that is back with less than some replicas have. One that has followed it since must not win on its
# position, and can rejoin the others only by GTID, and only if the primary has written nothing since.
async sub exclude_past_the_cut ($self) {
    my $record      = $self->record;
    my @rows        = map { $_->row } $self->operation->rescue->replicas->@*;
    my @past        = past_the_cut(await($self->old->binlog_sizes), @rows) or return;
    my ($place)     = sort { compare_positions($a, $b) } map { progress_of($_) } @past;
    my $has_written = (await $self->old->transactions_after({ file => $place->{file}, pos => 4 }))->@*;
    for my $row (@past) {
        $record->{past_the_cut}{ $row->{id} } = $has_written || !$row->{channel}{by_gtid} ? 'apart' : 'behind';
        next if $record->{lossy};
        $record->{excluded}{ $row->{id} } = 'it has followed the primary past the place where its binlog was cut short';
        push $record->{short}->@*, $row->{id};
    }
    return;
}

sub holds_majority_of ($self, @ids) {
    my %is_frozen = map { $_->id => 1 } $self->operation->rescue->replicas->@*;
    return 2 * (grep { $is_frozen{$_} } @ids) > @ids;
}

# A stopped receiver starts again when its server does; a parked one cannot log in. Resolves to a line for the
# timeline, and to the ackers that are lost by now, which count as never frozen.
async sub park_ackers ($self, $snapshot) {
    my ($record, $replicas) = ($self->record, $self->operation->replicas);
    my @ackers = grep { $_ ne $record->{winner} && $record->{channels}{$_} } $record->{semisync}{ackers}->@*;
    my @ids    = grep { !$self->failures->{$_}  && row_of($snapshot, $_)->{locked} } @ackers;
    my %error;
    @error{@ids} =
        await settle_all(map { within(FREEZE_SECONDS, $replicas->get($_)->park(PARK_SECONDS), 'no answer') } @ids);

    my $keeps_channel = $self->winner->config->{skip_reset_slave};
    $record->{unparked} = [(grep { $error{$_} } @ids), $keeps_channel ? $record->{winner} : ()];
    my @lost = grep { $error{$_} && error_kind($error{$_}) !~ /\A(?:deferred|applier|sql)\z/ } @ids;
    $self->failures->{$_} = error_text($error{$_}) for @lost;
    return (join(', ', @lost) . ' could not be parked', @lost) if @lost;
    return join(', ', map { $error{$_} ? "$_ is only frozen: " . error_text($error{$_}) : "$_ is parked" } @ids)
        || undef;
}

1;
