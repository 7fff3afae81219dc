package Regent::State::Learning;

use v5.26;
use warnings;
use experimental 'signatures';

# Puts what a snapshot shows into the memory. Only while the primary answers: after its failure, what matters is
# how things stood before.

use List::Util                  qw(any max min pairs);
use Regent::Decide::Containment qw(mark_of progress_of);
use Regent::Decide::SemiSync    qw(has_lost_relay_log never_falls_back);
use Regent::Decide::Topology    qw(has_restarted is_parked is_receiving is_up known row_of source_of usurpers);
use Regent::Decide::Writers 'writes_own';
use Regent::Position::File qw(compare_positions reaches);
use Regent::Util::Json 'to_json';

use Class::Tiny qw(memory watch policy);
use Regent::Util::Async 'wall_time';

my @FACTS = qw(
    flavor version release server_id uuid started_at gtid_mode log_bin log_updates sync_binlog flush_at_commit
    datadir binlog_dir pid_file encrypted_logs binlog_filters semisync events event_scheduler read_only writes_own
    missing_privileges
);

# The connection of a replica that has gone lasts until the primary has sent it something.
use constant ROUNDS_WITH_WRITES => 3;

use constant { DAY => 86_400, DAYS_OF_SILENCES => 30 };

sub learn ($self, $snapshot, $primary) {
    my ($memory, $id) = ($self->memory, $primary->{id});
    my $is_same = $id eq ($memory->data->{primary} // '');
    $self->follow_change($snapshot, $primary) if !$is_same;
    $primary = { %$primary, semisync => $self->_unless_owed($self->_with_strangers($primary)) };
    $primary->{binlog} //= ($primary->{remembered} // {})->{binlog} if $primary->{is_blocked};

    $self->_note_history($snapshot, $primary)  if $is_same;
    $self->_note_promises($snapshot, $primary) if $is_same;
    $self->_note_restored($snapshot, $primary) if $is_same;
    $self->remember($_) for $primary, _replicas_to_remember($snapshot, $primary);
    $self->_sample($snapshot, $primary);
    $self->_note_arrangement($primary);
    $self->note_silence;

    # A guard that closes a primary is not the operator's wish.
    $memory->set(was_open    => $primary->{read_only} ? 0 : 1) if !$primary->{read_only} || !$memory->data->{guard};
    $memory->set(may_be_open => undef)
        if !$primary->{read_only} && is_up(row_of($snapshot, $memory->data->{may_be_open} // $id) // $primary);
    $memory->set(strict => 1) if never_falls_back($primary->{semisync});
    $memory->set(alarm  => undef, contested => undef, took_over => undef);
    return $self->watch->read_at($id, $snapshot->@{qw(taken_at slowed_by)});
}

sub remember ($self, $row) {
    my $before = $self->memory->server($row->{id}) // {};
    my %after  = $row->%{ @FACTS, qw(id binlog gtids channel clock) };
    $after{channel} = $before->{channel} if $row->{channel} && $row->{channel}{on_feed};
    $after{events} //= $before->{events};
    $after{attached_at} = %$before && !$before->{channel} ? $row->{clock} : $before->{attached_at} if $row->{channel};
    $after{writes_own}  = writes_own($row);
    return $self->memory->set_server($row->{id}, \%after, _signature($before) ne _signature(\%after));
}

# Keeps each day's longest silence of the primary's `server` and of its `host` that has ended well.
sub note_silence ($self, @lengths) {
    my ($days, $today) = ($self->memory->data->{silences} // {}, int(wall_time() / DAY));
    return if $days->{$today} && !@lengths;
    my %longest = (server => 0, host => 0, ($days->{$today} // {})->%*);
    $longest{ $_->key } = max $longest{ $_->key }, 0 + sprintf '%.2f', $_->value for pairs @lengths;
    my @recent = grep { $_ > $today - DAYS_OF_SILENCES } keys %$days;
    return $self->memory->set(silences => { $days->%{@recent}, $today => \%longest });
}

# A loss is shown until somebody has acknowledged it.
sub note_verdict ($self, $record) {
    return if $record->{verdict}{name} ne 'lost';
    return $self->memory->set(
        loss => { operation => $record->{id}, at => $record->{started}, $record->{verdict}->%{qw(reason size)} });
}

# Forgets all that was true only of the former primary.
sub begin_reign ($self, $id) {
    return $self->memory->set(
        primary => $id,
        samples => [],
        map({ $_ => {} } qw(stranded unsettled)),
        map { $_ => undef }
            qw(owed closed guard arrangement assured assured_from promised alarm contested unpublished may_be_open),
    );
}

# For an operation whose old primary is the primary after all.
sub forget_promotion ($self, $record) {
    my $memory = $self->memory;
    $self->begin_reign($record->{primary});
    for my $list (qw(deposed behind)) {
        my $marks = $memory->data->{$list};
        $memory->mark($list => $_, undef) for grep { ($marks->{$_}{operation} // '') eq $record->{id} } keys %$marks;
    }
    return;
}

# The primary was changed by a person, or by another manager.
sub follow_change ($self, $snapshot, $primary) {
    my $memory = $self->memory;
    my $former = row_of($snapshot, $memory->data->{primary} // '');
    my $wanted = $former && ($memory->data->{owed} // ($former->{remembered} // {})->{semisync});
    $memory->mark(behind => $_, { spared => 0 }) for keys $memory->data->{unsettled}->%*;
    $self->begin_reign($primary->{id});
    return if !$former;

    my $semisync = $primary->{semisync};
    my $is_short = $wanted && $wanted->{enabled} && !($semisync->{enabled} && $semisync->{acks} >= $wanted->{acks});
    $memory->set(owed => $wanted) if $is_short && $semisync->{available} && $self->policy->{moves_semisync};
    $memory->set(unpublished => { from => $former->{id} }) if $memory->data->{took_over} && $self->policy->{announces};
    return $self->_depose($snapshot, $former, $primary) if !is_receiving($former);

    # The other manager's switch did not get as far as moving these.
    my @unmoved = grep { $_ != $primary && source_of($_) eq $former->{id} } $snapshot->{servers}->@*;
    $memory->mark(behind => $_->{id}, { misled => 1 }) for $memory->data->{took_over} ? @unmoved : ();
    return;
}

# One that someone has closed, and is still at work on, is spared everything but being kept read-only.
sub _depose ($self, $snapshot, $former, $primary) {
    my $memory    = $self->memory;
    my $is_spared = is_up($former) && !has_restarted($former) && !$memory->data->{took_over};
    my $before    = $former->{remembered} // {};
    $memory->mark(
        deposed => $former->{id},
        {
            spared    => $is_spared ? 1 : 0,
            boot_id   => ($memory->data->{processes}{ $former->{id} } // {})->{boot_id},
            last_seen => { $before->%{qw(started_at binlog sync_binlog flush_at_commit)} },
            channel   => ($primary->{remembered} // {})->{channel},
        }
    );
    my @followers = grep { $_ != $primary && source_of(known($_)) eq $former->{id} } $snapshot->{servers}->@*;
    $memory->mark(behind => $_->{id}, { spared => $is_spared ? 1 : 0, misled => 1 }) for @followers;
    return;
}

# A replica that was made writable may be the successor of a primary that is closed, or that a manager has fenced by
# stopping that replica. Only how it was before shows that.
sub _replicas_to_remember ($snapshot, $primary) {
    my $is_managers_work = sub ($row) { is_parked($row) || $snapshot->{memory}{unsettled}{ $row->{id} } };
    my @successors  = grep { $primary->{read_only} || $is_managers_work->($_) } usurpers($snapshot, $primary->{id});
    my %is_left_out = map  { $_->{id} => 1 } $primary, @successors;
    return grep { is_up($_) && !$is_left_out{ $_->{id} } } $snapshot->{servers}->@*;
}

sub _signature ($row) { return to_json([@$row{@FACTS}, $row->{channel} && $row->{channel}{source}]) }

# While a count is owed, a reading that shows it in force may be from just before it was lowered.
sub _unless_owed ($self, $semisync) {
    my $owed = $self->memory->data->{owed};
    return $owed && ($semisync->{acks} // 0) >= $owed->{acks} ? { %$semisync, active => 0 } : $semisync;
}

# An acker that cannot be accounted for is a stranger if it is new, or outlasts several rounds of writes.
sub _with_strangers ($self, $primary) {
    my ($semisync, $before) = ($primary->{semisync}, $primary->{remembered});
    my $counted = $semisync->{strangers} // 0;
    my $earlier = $before && $self->watch->holds($primary->{id}) && $before->{semisync};
    my $new     = $earlier ? max 0, $semisync->{clients} - $earlier->{clients} : $counted;
    my $certain = min $counted, $new + ($earlier && $earlier->{strangers} || 0);

    $self->{outlasted} = 0 if $counted == $certain;
    $self->{outlasted}++   if $counted > $certain && compare_positions($primary->{binlog}, $before->{binlog}) > 0;
    return { %$semisync, strangers => ($self->{outlasted} // 0) >= ROUNDS_WITH_WRITES ? $counted : $certain };
}

# A binlog that has gone backwards was reset. A replica is stranded until it is seen to receive the new one.
sub _note_history ($self, $snapshot, $primary) {
    my ($memory, $end) = ($self->memory, $primary->{binlog});
    my $was_reset = $end && !reaches($end, ($primary->{remembered} // {})->{binlog});
    $memory->set(samples => [], promised => undef, arrangement => undef) if $was_reset;
    return if !$was_reset && !$memory->data->{stranded}->%*;

    for my $row (grep { source_of(known($_)) eq $primary->{id} } $snapshot->{servers}->@*) {
        my ($place, $mark) = (progress_of(known($row)), $memory->data->{stranded}{ $row->{id} });
        my $is_within = is_receiving($row) && reaches($end, $place);
        my $has_moved = !$mark || compare_positions($place, $mark->{at}) || !compare_positions($place, $end);
        if    ($is_within && $has_moved) { $memory->mark(stranded => $row->{id}, undef) }
        elsif ($was_reset)               { $memory->mark(stranded => $row->{id}, { at => $place, by_reset => 1 }) }
    }
    return;
}

# A replica that is restored from an older backup names a deposed primary again. That must not pass for a
# reinstatement when that server comes back.
sub _note_restored ($self, $snapshot, $primary) {
    my $memory = $self->memory;
    for my $row (grep { $_ != $primary && $memory->data->{deposed}{ source_of($_) } } $snapshot->{servers}->@*) {
        next if is_up(row_of($snapshot, source_of($row))) || $memory->data->{behind}{ $row->{id} };
        $memory->mark(behind => $row->{id}, { spared => 0 });
    }
    return;
}

# What an acker alone has acknowledged is lost with its relay log, or out of sight if it is a stranger.
sub _note_promises ($self, $snapshot, $primary) {
    my $before = ($primary->{remembered} // {})->{semisync} // {};
    return if !$before->{active};
    my @ackers =
        grep { is_up($_) && $_->{id} ne $primary->{id} && $_->{remembered} && $_->{remembered}{semisync}{acknowledges} }
        $snapshot->{servers}->@*;
    my $has_left = ($before->{strangers} // 0) > $primary->{semisync}{strangers};
    return
        if !$has_left
        && !any { source_of($_->{remembered}) eq $primary->{id} && has_lost_relay_log($_, $primary->{id}) } @ackers;
    return $self->memory->set(promised => mark_of($primary), arrangement => undef);
}

# Semi-sync vouches only for what was written since it last fell back or changed.
sub _note_arrangement ($self, $primary) {
    my @settings    = $primary->{semisync}->@{qw(active timeout waits_alone acks fallbacks)};
    my $arrangement = join ' ', map { $_ // '' } @$primary{qw(id started_at)}, @settings;
    my $is_unbroken = $arrangement eq ($self->memory->data->{arrangement} // '') && $self->watch->holds($primary->{id});
    return $is_unbroken || $self->memory->set(
        arrangement  => $arrangement,
        assured      => mark_of($primary),
        assured_from => $primary->{binlog}
    );
}

# The newest position of the primary that is older than max_loss, and a few since.
sub _sample ($self, $snapshot, $primary) {
    my ($data, $time, $limit) = ($self->memory->data, $snapshot->{time}, $snapshot->{settings}{max_loss});
    my $samples = $data->{samples};
    $data->{last_contact} = $time;
    return if $limit eq 'off' || !$primary->{binlog};
    push @$samples, [$time, $primary->{binlog}, mark_of($primary)]
        if !@$samples || $time - $samples->[-1][0] >= $limit / 20;
    shift @$samples while @$samples > 1 && $samples->[1][0] <= $time - $limit;
    return;
}

1;
