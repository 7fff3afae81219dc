package Regent::Operation::Reseed;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Rebuilds a server from a healthy replica, or else from the primary, and attaches it. Only ever run by hand; the record starts with `server`.
# From the first destructive step until the end, the server is marked, so that it is neither promoted nor attached.

use parent 'Regent::Operation';

use List::Util               qw(first uniq);
use Regent::Decide::Reseed   qw(choose_donor reseed_obstacles);
use Regent::Decide::SemiSync qw(ackers_lacking is_stalled);
use Regent::Decide::Topology qw(find_primary followers is_up no_primary_text row_of);
use Regent::Observe::Account 'replication_password';
use Regent::Observe::Copying 'examine_copying';
use Regent::Operation::Part::Copy::Backup;
use Regent::Operation::Part::Copy::Clone;
use Regent::Operation::Part::Owed qw(owe_semisync restore_semisync);
use Regent::Operation::Part::Replica;
use Regent::Position 'gtids';
use Regent::Position::File qw(file_number position);
use Regent::Util::Async    qw(failure_of poll settle_all);
use Regent::Util::Error 'fail';

use constant ACKER_SECONDS => 3;

sub kind          ($self) { return 'reseed' }
sub steps         ($self) { return qw(lock keep copy attach) }
sub moves_primary ($self) { return 0 }
sub target        ($self) { return $self->server($self->record->{server}) }

async sub plan ($self) {
    my ($id, $cluster) = ($self->record->{server}, $self->cluster);
    await $cluster->start_nodes;
    my $snapshot = $self->{snapshot} = await $cluster->snapshot(patience => 3);
    my $primary  = $self->{primary}  = _open_primary($snapshot);
    my $row      = $self->{row}      = row_of($snapshot, $id);
    fail(refused => "$id is the primary. Move that first: 'regent switch'") if $primary == $row;
    my ($follower) = grep { $_ != $primary } followers($snapshot, $id);
    fail(refused => "$follower->{id} replicates from $id. Move it first: 'regent rejoin $follower->{id}'") if $follower;

    my $mark = $snapshot->{memory}{deposed}{$id} // {};
    fail(refused => "$id cannot be reached: $row->{error}. Start it, and run this again")
        if !$mark->{reseeding} && !is_up($row);
    $self->{facts} = $mark->{reseeding} // _facts_of($row);
    my $donor     = $self->{donor} = choose_donor($snapshot, $self->{facts}, $primary);
    my @obstacles = await $self->_obstacles($mark);
    my %plan      = (
        server   => $id,
        primary  => $primary->{id},
        refusals => [map { { code => 'cannot_copy', text => $_ } } @obstacles]
    );
    return \%plan if !$donor;

    my $class = 'Regent::Operation::Part::Copy::' . ($donor->{flavor} eq 'mariadb' ? 'Backup' : 'Clone');
    $self->{copy} = $class->new(cluster => $cluster, donor => $donor->{id}, target => $id, check => $self->checker);
    return {
        %plan,
        donor    => $donor->{id},
        warnings => [$self->_warnings],
        actions  => [
            $mark->{reseeding}
            ? ()
            : "save the transactions that $id wrote itself in " . $cluster->config->state_directory,
            "DESTROY all data in $self->{facts}{datadir} on $id",
            "copy $donor->{id} with " . $self->{copy}->method,
            "attach it to $primary->{id}",
        ],
    };
}

# What has to be known of the server after its data is gone.
sub _facts_of ($row) {
    return {
        $row->%{qw(id datadir pid_file flavor release)},
        own_options => Regent::Operation::Part::Replica::own_options($row->{channel})
    };
}

sub _open_primary ($snapshot) {
    my ($primary, $why) = find_primary($snapshot);
    fail(refused => no_primary_text($why)) if !$primary;
    fail(refused => "the primary $primary->{id} cannot be reached. Start it, or run 'regent failover'")
        if !is_up($primary);
    fail(refused => "the primary $primary->{id} cannot commit. Run 'regent reopen' first")
        if $primary->{read_only} || is_stalled($primary);
    return $primary;
}

async sub _obstacles ($self, $mark) {
    my ($row, $donor) = @$self{qw(row donor)};
    my $target = { %$row, $self->{facts}->%* };
    await Future->needs_all(map { examine_copying($self->cluster, $_) } $target, $donor // ());
    my @obstacles = map { "$_->{text}. $_->{remedy}" } reseed_obstacles($target, $donor);
    return @obstacles if @obstacles;
    $self->{channel} = await $self->_model($mark);
    return (
        await($self->_doubts_about_host($mark)),
        $self->{channel} ? () : 'no replica shows how this cluster replicates. Run CHANGE MASTER on it, and this again',
        $mark->{reseeding} || $row->{read_only} ? () : "$row->{id} is writable. Set read_only=1 there first",
    );
}

# The channel after which the copy's is made. In a pair, only a record may still show one.
async sub _model ($self, $mark) {
    my ($donor, $primary) = @$self{qw(donor primary)};
    return $donor->{channel} if $donor != $primary;
    my $promotion = $mark->{operation} && await $self->cluster->past_operation($mark->{operation});
    return first { $_ && !$_->{on_feed} } $mark->{channel}, $self->{row}{channel},
        $promotion && $promotion->{winner} && $promotion->{channels}{ $promotion->{winner} },
        map { $_->{channel} } followers($self->{snapshot}, $primary->{id});
}

sub _ackers_lacking ($self) {
    my ($snapshot, $row, $primary) = @$self{qw(snapshot row primary)};
    my $without = { %$snapshot, servers => [grep { $_ != $row } $snapshot->{servers}->@*] };
    return ackers_lacking($without, $primary, $primary->{semisync});
}

sub _warnings ($self) {
    my $id = $self->{primary}{id};
    my @warnings;
    push @warnings,
        {
        code   => 'primary_is_donor',
        text   => "no replica can be copied, so the copy is read from the primary $id",
        remedy => 'That loads its disks, and holds up DDL and, for a moment, commits'
        }
        if $self->{donor} == $self->{primary};
    push @warnings,
        {
        code   => 'few_ackers',
        text   => "$id will wait for fewer semi-sync replicas until the copy is attached",
        remedy => 'Meanwhile the loss of its host can lose writes'
        }
        if $self->_ackers_lacking;
    return @warnings;
}

# A wrong ssh_host would have another server stopped and emptied. The host must have this server's own binlog.
async sub _doubts_about_host ($self, $mark) {
    my ($row, $node) = ($self->{row}, $self->cluster->node($self->{row}{id}));
    my $host = join ':', map { $_ // '' } $node->config->@{qw(hostname ssh_host ssh_port)};
    return $mark->{reseeding}{host} eq $host
        ? ()
        : "the SSH settings of $row->{id} have changed since the reseed began. Put them back"
        if $mark->{reseeding};

    $self->{facts}{host} = $host;
    my $is_there = $row->{binlog} && !await failure_of($node->call(
        try_binlog => directories => [$row->{binlog_dir}],
        from       => $row->{binlog},
        server_id  => $row->{server_id}
    ));
    return $is_there
        ? ()
        : "the host that SSH reaches does not show the binlog of $row->{id}, so it may be another's. Check ssh_host and log_bin";
}

async sub step_lock ($self) {
    my ($record, $plan) = ($self->record, await $self->plan);
    $self->refuse_if($plan->{refusals});
    @$record{qw(primary donor channel)} = (@$plan{qw(primary donor)}, $self->{channel});
    $self->{password} = await replication_password($self->cluster, $self->{snapshot}, $record->{primary});
    await $self->take_locks(
        $self->{snapshot},
        uniq $record->{donor},
        $self->_ackers_lacking ? $record->{primary} : (),
        is_up($self->{row})    ? $record->{server}  : ()
    );
    return;
}

# Nothing is destroyed unless this has worked.
async sub step_keep ($self) {
    my ($record, $row, $cluster) = ($self->record, $self->{row}, $self->cluster);
    my $mark = $self->memory->data->{deposed}{ $row->{id} } // {};
    return if $mark->{reseeding};

    my $promotion = $mark->{operation} && await $cluster->past_operation($mark->{operation});
    my $sizes     = await $self->target->binlog_sizes;
    my ($oldest)  = sort { file_number($a) <=> file_number($b) } keys %$sizes;
    my $end       = $promotion && $promotion->{primary} eq $row->{id} && $promotion->{end};
    my $from      = $end && ($sizes->{ $end->{file} } // 0) >= $end->{pos} ? $end : position($oldest, 4);
    my $path      = $cluster->config->state_directory . "/$record->{id}-own.binlog";
    my $extract   = await $cluster->node($row->{id})->save_extract(
        $path,
        directories => [$row->{binlog_dir}],
        from        => $from,
        only_from   => $row->{server_id},
        check       => sub { $self->check_cancelled }
    );
    fail(refused =>
            "its transactions could not be saved, so nothing was destroyed: $extract->{problem}. Mend that, or reset its binlog, and run this again"
    ) if $extract->{problem};
    $record->{kept} = $extract->{transactions} ? $path : undef;
    return $extract->{transactions}
        ? "$extract->{transactions} transactions of its own are saved in $path"
        : 'it has no transactions of its own';
}

# Without GTIDs, a replica's applier stands still during the copy, so that the copy has a known position.
async sub step_copy ($self) {
    my ($record, $memory, $donor) = ($self->record, $self->memory, $self->server($self->record->{donor}));
    $memory->mark(
        deposed => $record->{server},
        { operation => $record->{id}, reseeding => $self->{facts}, channel => $record->{channel} }
    );
    my $lacking = $self->_ackers_lacking;
    my $lowered = $lacking && owe_semisync($self->cluster, $record->{primary}, $self->{primary}{semisync}, $lacking);
    await $memory->save;
    await $self->save;
    await $self->server($record->{primary})->set_semisync($lowered) if $lowered;
    await $self->target->stop_replication($self->{row}{channel})    if $self->{row}{channel};

    if ($self->_is_donor_replica && !$record->{channel}{by_gtid}) {
        await $donor->stop_applier($record->{channel});
        $record->{position} = (await $donor->channel($record->{channel}{name}))->{executed};
    }
    await $self->{copy}->copy({ $self->{donor}->%*, is_replica => $self->_is_donor_replica }, $self->{facts});
    await $self->_release_donor;
    return "$record->{donor} is copied";
}

async sub step_attach ($self) {
    my ($record, $target, $cluster) = ($self->record, $self->target, $self->cluster);
    $target->disconnect;
    my $is_back = async
        sub { $self->check_cancelled; !(await failure_of($cluster->lock->log_in($target))) && $target->is_locked };
    await poll($self->{copy}->SERVICE_SECONDS, $is_back)
        or fail(timeout => "$record->{server} did not start. Look at its error log");
    my $row = await $target->observe;
    fail(failed => "the copy into $record->{server} did not complete")
        if $row->{flavor} eq 'mysql' && !await $target->has_been_cloned;
    await $target->set_number(read_only => 1);

    # It has inherited the donor's channel, without the relay logs.
    for my $channel ($row->{channels}->@*) {
        await $self->gate->forget_source($target->id, $channel, { written_off => 1 });
    }
    await $self->gate->reset_binlog($target->id, { written_off => 1 })
        if $row->{flavor} eq 'mariadb' && $row->{log_bin};
    await $self->_take_place_of_copy($row) if !$self->_is_donor_replica;
    await $target->set_semisync({ enabled => 0 });
    await $target->become_acker if $self->{primary}{semisync}{enabled} || $self->memory->data->{owed};
    my $replica = Regent::Operation::Part::Replica->new(
        gate  => $self->gate,
        id    => $record->{server},
        saved => Regent::Operation::Part::Replica::modelled_on($record->{channel}, $self->{facts}{own_options} // {})
    );
    await $replica->attach(
        $record->{primary}, { written_off => 1 },
        password => $self->{password},
        by_gtid  => $record->{channel}{by_gtid},
        position => $record->{position}
    );
    $self->memory->mark($_ => $record->{server}, undef) for qw(deposed behind doubted stranded rewinds);
    await $self->_restore_semisync;
    return "$record->{server} follows $record->{primary}";
}

sub _is_donor_replica ($self) { return $self->record->{donor} ne $self->record->{primary} }

# A copy of the primary has no replication state, or a stale one, and its scheduled events are enabled.
async sub _take_place_of_copy ($self, $row) {
    my $place = await $self->{copy}->place;
    $self->record->{position} = $place->{position} if !$self->record->{channel}{by_gtid};
    await $self->gate->reset_gtids(
        $self->target->id,
        gtids($row, $row->{gtid_applied}, $place->{gtids})->text,
        { written_off => 1 }
    ) if $row->{flavor} eq 'mariadb';
    return if !(await $self->target->enabled_events)->@*;
    await failure_of($self->target->set_scheduler(0));    # fails where the scheduler is disabled for good
    return $self->note(
        $self->target->id . " has the primary's scheduled events, enabled. Keep event_scheduler off there");
}

async sub _restore_semisync ($self) {
    my $primary = $self->server($self->record->{primary});
    return if !$self->memory->data->{owed} || !$primary->is_locked;
    my $is_restored =
        async sub { await restore_semisync($self->cluster, $primary->id, await $primary->semisync_clients) };
    return (await poll(ACKER_SECONDS, $is_restored))
        || $self->note(
        $primary->id . ' still lacks semi-sync replicas; a monitor restores its count when they are back');
}

async sub undo ($self, $error) {
    my ($record, $cluster) = ($self->record, $self->cluster);
    await settle_all($self->target->abort_clone,
        map { $cluster->node($_)->call('programs_end') } @$record{qw(server donor)});
    await $self->_release_donor;
    $self->note("$record->{server} may hold no usable data. Run 'regent rejoin $record->{server} --reseed' again");
    return 'undone';
}

async sub _release_donor ($self) {
    my ($record, $donor) = ($self->record, $self->server($self->record->{donor}));
    return if !$self->_is_donor_replica;
    await $self->cluster->lock->log_in($donor);
    my $channel = await $donor->channel($record->{channel}{name});
    return $channel->{applier} eq 'stopped' && await $donor->start_applier($channel);
}

1;
