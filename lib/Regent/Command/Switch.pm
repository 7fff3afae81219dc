package Regent::Command::Switch;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use Regent::Config::Time      qw(duration parse_time time_text);
use Regent::Operation::Report qw(plan_lines warning_lines);
use Regent::Service::Control;
use Regent::Util::Async 'wall_time';
use Regent::Util::Error 'fail';

sub flags           ($self) { return qw(to=s at=s reason=s cancel kill-blockers wait=s yes|y dry-run json) }
sub changes_cluster ($self) { return !defined $self->option('at') && !$self->option('cancel') }

sub most_arguments ($self) { return 1 }

sub run ($self, $stray = undef) {
    fail(usage => "unexpected argument '$stray'. Name the new primary with --to") if defined $stray;
    fail(usage => '--cancel takes neither --at nor --to')
        if $self->option('cancel') && grep { defined $self->option($_) } qw(at to);
    fail(usage => '--reason is for a switch that is scheduled with --at')
        if defined $self->option('reason') && !defined $self->option('at');
    return $self->_cancel if $self->option('cancel');
    my %switch = (
        to            => $self->server_id($self->option('to')),
        kill_blockers => $self->option('kill-blockers'),
        wait          => duration('--wait', $self->option('wait')),
    );
    return $self->_schedule(%switch) if defined $self->option('at');
    return $self->operate(
        sub ($plan) { "Switch from $plan->{primary} to $plan->{winner}?" },
        action => 'switch',
        %switch
    );
}

sub _schedule ($self, %switch) {
    my %signature = $self->signature;
    my $at        = parse_time($self->option('at'), wall_time);
    my $plan      = $self->request(action => 'switch', %switch, dry_run => 1)->{plan};
    if ($plan->{refusals}->@*) {
        $self->print_result($plan, plan_lines($plan));
        return 1;
    }
    fail(refused =>
            q{a scheduled switch is carried out by the monitor, and none is running. Start 'regent monitor' first})
        if !Regent::Service::Control->reach($self->config->state_directory);

    my $what     = "from $plan->{primary} to " . ($switch{to} // 'the best replica then') . ' at ' . time_text($at);
    my $is_asked = !$self->option('yes') && !$self->option('dry-run');
    $self->confirm("Switch $what?", plan_lines($plan)) if $is_asked;
    my $result = $self->request(
        action   => 'schedule',
        schedule => { %switch, %signature{qw(by reason)}, at => $at, primary => $plan->{primary} },
        dry_run  => $self->option('dry-run')
    );
    $self->print_result(
        { %$result, warnings => $plan->{warnings} },
        $is_asked ? () : warning_lines($plan),
        ($self->option('dry-run') ? 'Would schedule' : 'Scheduled') . " a switch $what.",
        $result->{previous} ? 'It replaces the one at ' . time_text($result->{previous}{at}) . '.' : ()
    );
    return 0;
}

sub _cancel ($self) {
    my $result = $self->request(action => 'schedule', schedule => undef, dry_run => $self->option('dry-run'));
    my $verb   = $self->option('dry-run') ? 'Would cancel' : 'Cancelled';
    $self->print_result($result,
        $result->{previous}
        ? "$verb the switch at " . time_text($result->{previous}{at}) . '.'
        : 'No switch is scheduled.');
    return 0;
}

1;

__END__

=head1 NAME

regent switch - move a live primary

=head1 SYNOPSIS

  regent switch [--conf FILE] [--to SERVER] [--kill-blockers] [--wait TIME] [--yes] [--dry-run] [--json]
  regent switch [--conf FILE] [--to SERVER] --at TIME
  regent switch [--conf FILE] --cancel

=head1 DESCRIPTION

Blocks writes for a moment, promotes a replica, and makes the old primary a replica. If the block would last longer
than C<switch_timeout>, or anything fails, or you press Ctrl-C, the old primary is reopened. It needs no SSH, except
for C<vip>. A running monitor carries it out, and then watches the new primary.

=head1 OPTIONS

=over

=item --to SERVER

Promote this one: a host, host:port or section name.

=item --wait TIME

How long to wait for long writes, open transactions, locks and lag before refusing. The default is 10s.

=item --kill-blockers

End the sessions that would hold the switch up.

=item --at TIME, --reason TEXT

Have the monitor switch later: C<03:00>, C<'2027-01-10 03:00'> or C<+20m>, in local time. C<regent status> shows the reason.

=item --cancel

Remove the scheduled switch.

=item --yes, --dry-run

Do not ask; or only show the plan.

=item --json

Print the plan or the record as JSON. Progress then goes to standard error.

=back

=head1 EXIT CODES

0 done, 1 refused or undone, 2 bad usage or config, 10 the new primary is in place but something needs attention,
20 failed and needs an operator.

=cut
