package Regent::Operation::Part::Promotion;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# What a failover and a switch do to their winner: record how things stood, open it, and tell the clients.

use parent 'Regent::Operation::Part';

my @LAST_SEEN =
    qw(flavor gtid_mode server_id uuid binlog gtids sync_binlog flush_at_commit started_at clock events event_scheduler log_bin binlog_filters);

use List::Util 'first';
use Regent::Decide::Containment 'mark_of';
use Regent::Decide::Topology qw(followers is_stopped is_up known row_of source_of);
use Regent::Position 'gtids';
use Regent::Util::Async qw(failure_of now within);
use Regent::Util::Error qw(error_kind error_text);

# Everything that undoing or finishing needs to know. $seen is the old primary's row, as it was last read.
sub record_settings ($self, $snapshot, $seen) {
    my ($record, $memory) = ($self->record, $snapshot->{memory});
    my $old = $record->{primary};
    for my $row (grep { $_->{id} ne $old } $snapshot->{servers}->@*) {
        $record->{channels}{ $row->{id} }  = _own_channel($snapshot, $row, $old) // next;
        $record->{semisyncs}{ $row->{id} } = known($row)->{semisync};
    }
    my @read_only = grep { is_up($_) && $_->{read_only} } $snapshot->{servers}->@*;
    $record->{read_only_since} = { map { $_->{id} => $_->{started_at} } @read_only };
    $record->{last_seen}       = { $seen->%{@LAST_SEEN} };
    $record->{had_channel}     = $seen->{channel} && !$seen->{channel}{on_feed} ? 1                        : 0;
    $record->{former_source}   = $record->{had_channel}                         ? $seen->{channel}{source} : undef;
    $record->{source_id} = $seen->{server_id} // first { $_ } map { $_->{source_id} } values $record->{channels}->%*;
    $record->{semisyncs}{$old} = $seen->{semisync};
    $record->{wanted_semisync} = $memory->{owed} // $seen->{semisync} // _inferred_semisync($snapshot, $old);
    $record->{boot_id}         = ($memory->{processes}{$old} // {})->{boot_id};

    # A replica that has not connected since it started does not know who its source is.
    for my $channel (values $record->{channels}->%*) {
        $channel->{source_id}   = $record->{source_id};
        $channel->{source_uuid} = $seen->{uuid} // $channel->{source_uuid};
    }
    return;
}

# Of a primary that this manager has never read, its replicas tell: they acknowledge, and each has the settings with
# which it would be the source.
sub _inferred_semisync ($snapshot, $old) {
    my @able  = map { $_->{semisync} } grep { $_->{semisync}{available} } followers($snapshot, $old);
    my $model = first { $_->{acknowledges} } @able;
    return $model && { %$model, enabled => 1, active => 1 };
}

sub _own_channel ($snapshot, $row, $source) {
    my @views   = grep { defined } $row->{channel}, ($row->{remembered} // {})->{channel};
    my $channel = first { !$_->{on_feed} && $_->{source} eq $source } @views;
    return {%$channel} if $channel;
    return             if source_of($row) ne $source;

    # Another manager left this replica on its feed, and took the knowledge of its account with it.
    my $model = first { $_ && !$_->{on_feed} } map { $_->{channel} } $snapshot->{servers}->@*;
    return { $row->{channel}->%*, $model ? $model->%{qw(host port user options by_gtid)} : () };
}

# Servers that should have been moved, but cannot be reached or have lost their channel.
sub record_absent ($self, $snapshot) {
    my $record  = $self->record;
    my %is_part = map { $_ => 1 } $record->{primary}, $record->{replicas}->@*, keys $snapshot->{memory}{deposed}->%*;
    $record->{absent} = {};
    for my $row (grep { !$is_part{ $_->{id} } } $snapshot->{servers}->@*) {
        my $id = $row->{id};
        if (!$row->{locked}) {
            $record->{absent}{$id} = 'it could not be reached: ' . ($row->{error} // 'its lock is held elsewhere');
        }
        elsif (!$row->{channel} && $record->{channels}{$id}) { $record->{absent}{$id} = 'it is no longer a replica' }
    }
    return;
}

# The position is fixed before the winner takes any write, so every replica attaches at the same place.
async sub record_position ($self, $row) {
    $self->record->@{qw(position gtids flavor winner_logs_updates)} = @$row{qw(binlog gtids flavor log_updates)};
    return if !$row->{offline};

    # It would turn the replicas away too.
    $self->log->warning($self->winner->id . ' had offline_mode=ON, which is turned off');
    return await $self->winner->admit_clients;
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
    await $self->gate->clear_to_open($record->{winner});
    $self->adopt_winner;
    await $self->_publish                             if $policy->{publishes_first};
    await $self->gate->open_server($record->{winner}) if $policy->{opens_winner};
    $operation->enter('open');
    $record->{opened_after} //= $operation->elapsed;
    $self->adopt_winner;
    await $self->_publish if !$policy->{publishes_first};
    return "$record->{winner} takes writes";
}

# A winner that has restarted has begun to follow the old primary again.
async sub stop_old_channel ($self, $snapshot) {
    my $row = row_of($snapshot, $self->record->{winner});
    return
        if source_of($row) ne $self->record->{primary} || $row->{channel}{receiver} eq 'stopped' || !$row->{read_only};
    return await $self->winner->stop_replication($row->{channel});
}

# Once it may have taken writes, a winner that dies cannot simply be replaced. The others are brought level and made
# its replicas all the same, so that it is a primary that has failed, and is reopened or failed over like any other.
async sub is_winner_lost ($self) {
    my $record = $self->record;
    return 1 if $record->{winner_lost};
    return 0 if !await failure_of(within(2, $self->winner->confirm_lock, 'no answer'));
    await $self->cluster->lock->confirm_term;
    $record->{winner_lost} = 1;
    $self->note(
        "$record->{winner} was lost as it became the primary; it is now reopened or failed over like any primary");
    $self->adopt_winner;
    return 1;
}

async sub _publish ($self) {
    my $record = $self->record;
    my $error  = await failure_of($self->gate->publish($self->change));
    die $error if $error && error_kind($error) eq 'lock';
    @$record{qw(published unpublished)} = $error ? (0, 1) : (1, undef);
    return $error && $self->note('clients may not find the new primary: ' . error_text($error));
}

# Unlike dropping its channel, this can be undone.
async sub park_winner ($self) {
    my $channel = (await $self->_old_channel) // return;
    my $winner  = $self->operation->replicas->get($self->record->{winner});
    return                               if $channel->{user} ne $winner->saved->{user};
    return await $self->drop_old_channel if !$channel->{executed} || !is_stopped({ channel => $channel });
    return await $winner->lock_out($channel->{executed});
}

# One that is to be kept may still point at the feed, or at the replica from which the winner fetched.
async sub drop_old_channel ($self) {
    my $id = $self->record->{winner};
    return await $self->operation->replicas->get($id)->restore_channel
        if $self->_keeps_channel && !$self->record->{winner_lost};
    my $channel = (await $self->_old_channel) // return;
    return await $self->gate->forget_source($id, $channel, { drained => 1 });
}

sub _keeps_channel ($self) { return $self->winner->config->{skip_reset_slave} || $self->record->{skip_repoint} }

# Unless it is to be left alone.
async sub _old_channel ($self) {
    my ($record, $winner) = ($self->record, $self->winner);
    return if $self->_keeps_channel || $record->{winner_lost};
    my $name = $record->{channels}{ $record->{winner} }{name};
    return first { $_->{name} eq $name } (await $winner->channels)->@*;
}

# From here on the winner is the primary, whatever else happens.
sub adopt_winner ($self) {
    my ($record, $cluster) = ($self->record, $self->cluster);
    my $memory  = $cluster->memory;
    my @earlier = $record->{flavor} eq 'mariadb' ? $memory->data->{inherited} : ();
    my $is_owed = $record->{opened} && !$record->{published} && $self->policy->{announces};
    my $start =
        mark_of({ $record->%{qw(flavor gtids)}, binlog => $record->{position}, $record->{last_seen}->%{'gtid_mode'} });
    $cluster->learning->begin_reign($record->{winner});
    $memory->set(
        inherited   => gtids($record, $record->{gtids}, @earlier)->text,
        owed        => $record->{owed},
        closed      => $record->{opened} ? undef                          : $self->closure,
        unpublished => $is_owed          ? { from => $record->{primary} } : undef,
        promised    => $start,
        was_open    => 1,
        took_over   => undef,
    );
    $self->_mark_unattached;
    $self->_remember_roles;
    return $self->winner->is_locked && $cluster->watch->read_at($record->{winner}, now);
}

# What a monitor needs to reopen a primary that this operation leaves closed.
sub closure ($self) { return { operation => $self->record->{id}, semisync => $self->record->{wanted_semisync} } }

sub _mark_unattached ($self) {
    my ($record, $memory) = ($self->record, $self->cluster->memory);
    my %is_attached = map { $_ => 1 } $record->{winner}, ($record->{attached} // [])->@*;
    my @replicas    = map { keys(($record->{$_} // {})->%*) } qw(channels absent);
    for my $id (@replicas) {
        my %halted = ($memory->data->{behind}{$id} // {})->{halted} ? (halted => 1) : ();
        $memory->mark(behind => $id, $is_attached{$id} ? undef : { operation => $record->{id}, %halted });
    }

    my $old  = $record->{primary};
    my %mark = (
        ($memory->data->{deposed}{$old} // {})->%*,
        operation => $record->{id},
        $record->%{qw(boot_id had_channel former_source)}
    );
    return $memory->mark(deposed => $old, $is_attached{$old} ? undef : \%mark);
}

# What was remembered of each in its old role must not pass for knowledge of it in its new one.
sub _remember_roles ($self) {
    my ($record, $memory) = ($self->record, $self->cluster->memory);
    my $old = $memory->server($record->{primary});
    $memory->set_server($record->{primary}, { %$old, read_only => 1 }) if $old;

    my $remembered = $memory->server($record->{winner}) // return;
    my %row        = (%$remembered, binlog => $record->{position}, gtids => $record->{gtids}, read_only => 0);
    @row{qw(events event_scheduler)} = $record->{last_seen}->@{qw(events event_scheduler)};
    $row{channel}                    = undef if !$record->{old_channel} && !$self->winner->config->{skip_reset_slave};
    $row{semisync} = { $record->{wanted_semisync}->%*, strangers => 0, $record->{owed} ? (active => 0) : () }
        if $self->operation->ackers->are_wanted;
    return $memory->set_server($record->{winner}, \%row);
}

sub moves_scheduler ($self) {
    my $seen = $self->record->{last_seen};
    return $self->policy->{moves_events} && $seen->{event_scheduler} && ($seen->{events} // [])->@*;
}

# Replicas hold every event as disabled, whatever it was on the primary. Enabling one is logged, and that disables
# it on the old primary when it replicates.
async sub move_events ($self) {
    my $winner = $self->record->{winner};
    return if !$self->policy->{moves_events} || $self->record->{winner_lost};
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

1;
