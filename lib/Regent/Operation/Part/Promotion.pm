package Regent::Operation::Part::Promotion;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# What a failover and a switch do to their winner: record how things stood, open it, and tell the clients.

use parent 'Regent::Operation::Part';

my @LAST_SEEN = qw(flavor server_id uuid binlog gtids sync_binlog flush_at_commit started_at events event_scheduler);

use List::Util 'first';
use Regent::Decide::Topology qw(is_up known row_of source_of);
use Regent::Position 'gtids';
use Regent::Util::Async 'failure_of';
use Regent::Util::Error qw(error_kind error_text fail);

# Everything that undoing or finishing needs to know. $seen is the old primary's row, as it was last read.
sub record_settings ($self, $snapshot, $seen) {
    my ($record, $memory) = ($self->record, $snapshot->{memory});
    my $old = $record->{primary};
    for my $row (grep { $_->{id} ne $old } $snapshot->{servers}->@*) {
        $record->{channels}{ $row->{id} }  = _own_channel($snapshot, $row, $old) // next;
        $record->{semisyncs}{ $row->{id} } = known($row)->{semisync};
    }
    $record->{last_seen}   = { $seen->%{@LAST_SEEN} };
    $record->{had_channel} = $seen->{channel} ? 1 : 0;
    $record->{source_id}   = $seen->{server_id} // first { $_ } map { $_->{source_id} } values $record->{channels}->%*;
    $record->{semisyncs}{$old} = $seen->{semisync};
    $record->{wanted_semisync} = $memory->{owed} // $seen->{semisync};
    $record->{boot_id}         = ($memory->{processes}{$old} // {})->{boot_id};
    return;
}

sub _own_channel ($snapshot, $row, $source) {
    my @views   = grep { defined } $row->{channel}, ($row->{remembered} // {})->{channel};
    my $channel = first { !$_->{on_feed} && $_->{source} eq $source } @views;
    return $channel if $channel || source_of($row) ne $source;

    # Another manager left this replica on its feed, and took the knowledge of its account with it.
    my $model = first { $_ && !$_->{on_feed} } map { $_->{channel} } $snapshot->{servers}->@*;
    return { $row->{channel}->%*, $model ? $model->%{qw(host port user options by_gtid)} : () };
}

# Servers that should have been moved but could not be reached.
sub record_absent ($self, $snapshot) {
    my $record  = $self->record;
    my %is_part = map  { $_ => 1 } $record->{primary}, $record->{replicas}->@*, keys $snapshot->{memory}{deposed}->%*;
    my @absent  = grep { !$is_part{ $_->{id} } && !$_->{locked} } $snapshot->{servers}->@*;
    $record->{absent} =
        { map { $_->{id} => 'it could not be reached: ' . ($_->{error} // 'its lock is held elsewhere') } @absent };
    return;
}

# The position is fixed before the winner takes any write, so every replica attaches at the same place.
async sub record_position ($self) {
    my $row = await $self->winner->observe(quick => 1);
    $self->record->@{qw(position gtids flavor winner_logs_updates)} = @$row{qw(binlog gtids flavor log_updates)};
    return;
}

# For the routes.
sub change ($self, %extra) {
    my $record = $self->record;
    return {
        $record->%{qw(kind number detach_old)},
        from         => $self->old->config,
        to           => $self->winner->config,
        host_answers => $record->{host}{reachable},
        %extra,
    };
}

async sub open_winner ($self) {
    my ($record, $operation, $policy) = ($self->record, $self->operation, $self->policy);
    $self->adopt_winner;
    await $self->_publish                             if $policy->{publishes_first};
    await $self->gate->open_server($record->{winner}) if $policy->{opens_winner};
    $operation->enter('open');
    $record->{opened_after} //= $operation->elapsed;
    $self->adopt_winner;
    await $self->_publish if !$policy->{publishes_first};
    return "$record->{winner} takes writes";
}

async sub _publish ($self) {
    my $error = (await failure_of($self->gate->publish($self->change))) // return;
    die $error if error_kind($error) eq 'lock';
    $self->record->{unpublished} = 1;
    return $self->note('clients may not find the new primary: ' . error_text($error));
}

async sub drop_old_channel ($self) {
    my ($record, $winner) = ($self->record, $self->winner);
    return if $winner->config->{skip_reset_slave} || $record->{skip_repoint};
    my $name    = $record->{channels}{ $record->{winner} }{name};
    my $channel = (first { $_->{name} eq $name } (await $winner->channels)->@*) // return;
    return await $self->gate->forget_source($winner->id, $channel, { drained => 1 });
}

# From here on the winner is the primary, whatever else happens.
sub adopt_winner ($self) {
    my ($record, $memory) = ($self->record, $self->cluster->memory);
    $self->_mark_unattached;
    my @earlier = $record->{flavor} eq 'mariadb' ? $memory->data->{inherited} : ();
    $memory->set(
        primary      => $record->{winner},
        inherited    => gtids($record, $record->{gtids}, @earlier)->text,
        owed         => $record->{owed},
        closed       => $record->{opened} ? undef : $self->closure,
        was_open     => 1,
        samples      => [],
        guard        => undef,
        arrangement  => undef,
        assured_from => undef
    );
    return $self->_remember_as_primary;
}

# What a monitor needs to reopen a primary that this operation leaves closed.
sub closure ($self) { return { operation => $self->record->{id}, semisync => $self->record->{wanted_semisync} } }

sub _mark_unattached ($self) {
    my ($record, $memory) = ($self->record, $self->cluster->memory);
    my %is_attached = map { $_ => 1 } $record->{winner}, ($record->{attached} // [])->@*;
    my @replicas    = map { keys(($record->{$_} // {})->%*) } qw(channels absent);
    $memory->mark(behind => $_, $is_attached{$_} ? undef : { operation => $record->{id} }) for @replicas;

    my $old = $record->{primary};
    my %mark =
        (($memory->data->{deposed}{$old} // {})->%*, operation => $record->{id}, $record->%{qw(boot_id had_channel)});
    return $memory->mark(deposed => $old, $is_attached{$old} ? undef : \%mark);
}

# What was remembered of the winner as a replica must not pass for knowledge of it as a primary.
sub _remember_as_primary ($self) {
    my $record     = $self->record;
    my $remembered = $self->cluster->memory->server($record->{winner}) // return;
    my %row        = (%$remembered, binlog => $record->{position}, gtids => $record->{gtids});
    @row{qw(events event_scheduler)} = $record->{last_seen}->@{qw(events event_scheduler)};
    $row{channel}                    = undef if !$record->{old_channel} && !$self->winner->config->{skip_reset_slave};
    $row{semisync}                   = { $record->{wanted_semisync}->%*, $record->{owed} ? (active => 0) : () }
        if $self->operation->ackers->are_wanted;
    $self->cluster->memory->data->{servers}{ $record->{winner} } = \%row;
    return;
}

sub moves_scheduler ($self) {
    my $seen = $self->record->{last_seen};
    return $self->policy->{moves_events} && $seen->{event_scheduler} && ($seen->{events} // [])->@*;
}

# Replicas hold every event as disabled, whatever it was on the primary. Enabling one is logged, and that disables
# it on the old primary when it replicates.
async sub move_events ($self) {
    my $winner = $self->record->{winner};
    return if !$self->policy->{moves_events};
    my $count = eval { await $self->_enable_events };
    $self->note("the scheduled events were not enabled on $winner: " . error_text($@)) if !defined $count;
    return $count ? "$count scheduled events run on $winner" : undef;
}

async sub _enable_events ($self) {
    my ($record, $winner) = ($self->record, $self->winner);
    my $events = $record->{last_seen}{events};
    $self->note(
        "it is not known which scheduled events ran on $record->{primary}; enable them on $record->{winner} by hand")
        if !$events && await $winner->has_events;
    return 0 if !$events || !@$events;
    await $winner->enable_events(@$events);
    await $winner->set_scheduler(1) if $self->moves_scheduler;
    return scalar @$events;
}

# A journal is acted on only if no server has since been made a primary, or given another source, by someone else.
sub check_journal_against ($self, $snapshot, $may_be_open) {
    my $record     = $self->record;
    my %is_planned = map { $_ => 1 } grep { defined } @$record{qw(primary winner peer)};
    for my $id ($record->{replicas}->@*) {
        my $row = row_of($snapshot, $id) // fail(mismatch => "$id is in the journal, but no longer in the config");
        next if !is_up($row);
        my $is_winner = $id eq ($record->{winner} // '');
        next
            if $row->{channel}
            ? $is_planned{ source_of($row) } && !($is_winner && $may_be_open && $row->{channel}{receiver} ne 'stopped')
            : $is_winner && $may_be_open;
        fail(     mismatch => "the servers do not match the unfinished $record->{kind} $record->{id}: $id "
                . ($row->{channel} ? 'replicates from ' . source_of($row) : 'is no longer a replica')
                . q{. Nothing was changed, and Regent is paused: look at 'regent status', then run 'regent resume'});
    }
    return;
}

1;
