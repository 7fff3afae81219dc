package Regent::Test::Chaos::Operator;

use v5.26;
use warnings;
use experimental 'signatures';

# The person on call. After a fault they switch everything back on and wait for Regent. They run a rewind that it
# names, and rebuild a server that it rightly refuses; whatever else they have to do is a broken invariant.

use List::Util qw(any);
use List::UtilsBy 'max_by';
use Time::HiRes 'time';
use Regent::Test::Util 'patience';

use Class::Tiny 'round';

# How long Regent is given to try a server that nobody can mend.
use constant SPOILT_SECONDS => 1.5;

sub stage ($self) { return $self->round->stage }
sub box   ($self) { return $self->round->box }

sub writable ($self) {
    return grep { $_->is_writable } $self->stage->databases;
}

sub only_writer ($self) {
    my @writable = $self->writable;
    return @writable == 1 ? $writable[0] : undef;
}

# True if the cluster is at full strength again, under the usual monitor.
sub restore_service ($self) {
    my ($round, $stage) = ($self->round, $self->stage);
    if (!$stage->monitor->is_running) {
        $round->breach('full strength in the end', 'the monitor ended with ' . $stage->monitor->exit_code);
        $stage->start_monitor;
    }
    return 0 if !$self->_await_primary || !$self->_await_full_strength;
    return 1 if !$stage->is_changed;
    $stage->replace_monitor;
    $stage->is_changed(0);
    return $self->_await_full_strength;
}

# Regent is paused meanwhile, or it would demote the server while that is being loaded.
sub rebuild ($self, $primary, @databases) {
    my ($round, $box) = ($self->round, $self->box);
    $box->regent('pause');

    # A dump waits for commits, and those for an acker.
    if ($self->stage->strict && !any { $_->follows($primary) } $box->others($primary, @databases)) {
        $round->unprotect($primary);
        $primary->sql('SET GLOBAL rpl_semi_sync_master_enabled = 0');
    }
    for my $database (@databases) {
        eval { $box->refill($database, $primary) } or $box->rebuild($database, $primary);
        $round->count('rebuilt');
        $round->mark(undef, $database);
        $self->{rebuilt}{$database} = 1;
    }
    return $box->regent('resume');
}

sub has_own_rows ($self, $database, $primary) {
    my @own       = $database->column('SELECT id FROM app.writes');
    my %is_shared = map { $_ => 1 } $primary->column('SELECT id FROM app.writes');
    return any { !$is_shared{$_} } @own;
}

# Servers are revived at each look, since Regent may just be killing one.
sub _await_primary ($self) {
    my $round       = $self->round;
    my $has_primary = sub { $self->stage->revive; $self->only_writer };
    $self->stage->revive;
    return 1 if $round->within(patience, $has_primary);
    if (my @writable = $self->writable) {
        $round->breach('one writer', "@writable are writable");
        return 0;
    }
    $round->lacks_primary('a primary in the end');
    for my $command (['resume'], [qw(reopen --yes)], [qw(failover --yes)], [qw(failover --yes --accept-loss)]) {
        next if $self->box->regent(@$command)->exit_code !~ /\A(?:0|10)\z/ || !$round->within(2, $has_primary);
        push $round->reasons->@*, "mended by 'regent @$command'";
        return 1;
    }
    return $self->_promote_by_hand;
}

sub _promote_by_hand ($self) {
    my ($round, $stage) = ($self->round, $self->stage);
    my $fullest = max_by { $_->value('SELECT COUNT(*) FROM app.writes') } $stage->databases;
    $stage->monitor->stop;
    $round->promoted_by_hand($fullest);
    $round->unprotect($fullest);
    $fullest->sql('SET GLOBAL tx_read_only = 0') if $fullest->software->is_mariadb;
    $fullest->sql('STOP SLAVE', 'RESET SLAVE ALL', 'SET GLOBAL read_only = 0');
    $self->rebuild($fullest, $self->box->others($fullest));
    $self->box->state_dir->remove_tree({ safe => 0 });
    push $round->reasons->@*, "no command helped; $fullest was opened by hand";
    return $stage->start_monitor;
}

sub _await_full_strength ($self) {
    my ($round, $lack) = ($self->round);
    @$self{qw(since recent)} = (time, {});
    my $is_whole = sub {
        $lack = eval { $self->_what_is_lacking } // $@ =~ s/\n.*//sr;
        return !$lack;
    };
    return 1 if $round->within(patience, $is_whole);
    $round->breach('full strength in the end', $lack);
    return 0;
}

sub _what_is_lacking ($self) {
    my $stage = $self->stage;
    $stage->revive;
    my $primary = $self->only_writer // return 'not one server is writable';
    my @loose   = grep { !$_->follows($primary) } $self->box->others($primary);

    # A channel that was left on a restored server starts by itself.
    my @refused =
        grep { $_->follows($primary) && $stage->news =~ /\Q$_\E stays fenced.*--reseed/ } $self->box->others($primary);
    my @hopeless = grep { $self->_is_hopeless($_, $primary) } @loose, @refused;
    $self->rebuild($primary, @hopeless) if @hopeless;
    @loose = grep { !$_->follows($primary) } @loose;
    return join '; ', map { _why_loose($_, $primary) } @loose if @loose;
    return "semi-sync is off on $primary" if $stage->strict && !$self->_has_semisync($primary);

    my @slow = grep { !$self->_keeps_up($_, $primary) } $self->box->others($primary);
    return "@slow does not keep up with $primary" if @slow;

    # Last, since starting the command costs more than all of the above.
    my $status = $stage->status;
    return 'status is red: ' . join '; ', map { $_->{text} } $status->{blockers}->@* if !$stage->is_green;
    return 'a server is still deposed'
        if any { $_->{role} eq 'deposed' && !$self->{rebuilt}{ $_->{id} } } $status->{servers}->@*;
    return "status names $status->{primary} as the primary" if $status->{primary} ne $primary;
    return $stage->strict || $status->{monitor}{guard} ? '' : 'the guard is not armed';
}

# A server follows for a moment even if it fails on its first transaction, so it must get past a recent one.
sub _keeps_up ($self, $database, $primary) {
    my $recent = $self->{recent}{$primary} //= $self->round->writer->first_ack_on($primary, $self->{since});
    return 0 if !$recent || !$database->follows($primary);
    return $database->value("SELECT COUNT(*) FROM app.writes WHERE id = $recent->{id}");
}

sub _why_loose ($database, $primary) {
    my $status = $database->replication // {};
    return join ': ', "$database does not follow $primary", grep { $_ } @$status{qw(Last_IO_Error Last_SQL_Error)};
}

# Without GTIDs, a server that has missed a change of primary may have no position, however sound it is.
sub _is_hopeless ($self, $database, $primary) {
    my ($round, $stage) = ($self->round, $self->stage);
    return 0 if $self->{rebuilt}{$database};
    my $harm = $round->harm->{$database} // '';
    return 1 if $harm eq 'spoilt' && time > $self->{since} + SPOILT_SECONDS;

    return 0 if $self->{rewound}{$database};
    my $refused = qr/ stays fenced| is not attached: it has (?:applied|reached)|\b.*--reseed/;
    my ($refusal) = $stage->news =~ /(\Q$database\E(?:$refused).*)/ or return 0;
    $round->breach('full strength in the end', "a sound server is refused: $refusal")
        if $stage->gtid && !$harm && !$self->has_own_rows($database, $primary);
    return $refusal !~ /--rewind/ || !$self->_rewind($database, $harm);
}

sub _rewind ($self, $database, $harm) {
    my $round  = $self->round;
    my $rewind = $self->box->regent('rejoin', "$database", '--rewind', '--yes');
    return $self->{rewound}{$database} = 1 if !$rewind->exit_code;
    $round->breach('full strength in the end', 'the rewind that Regent names fails: ' . $rewind->output)
        if !$harm && $rewind->output !~ /--reseed|'regent rejoin \S+' first/;
    return 0;
}

sub _has_semisync ($self, $primary) {
    my $round = $self->round;
    if ($round->semisync_is_manual) {
        $primary->sql('SET GLOBAL rpl_semi_sync_master_enabled = 1');
        $_->{until} //= time for $round->unprotected->@*;
    }
    return $primary->value(q{SHOW STATUS LIKE 'Rpl_semi_sync_master_status'}) eq 'ON';
}

1;
