package Regent::Command::Check;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use List::Util    qw(pairgrep pairkeys);
use List::UtilsBy qw(partition_by uniq_by);
use Regent::Decide::Findings 'findings';
use Regent::Decide::Outlook 'outlook';
use Regent::Decide::Reseed 'rehearse_reseeds';
use Regent::Decide::Status 'rehearse';
use Regent::Decide::Topology qw(find_primary is_up);
use Regent::Observe::Survey 'survey';
use Regent::Service::Proxies 'look_at_proxies';
use Regent::Service::Storage qw(load_memory_if_whole storage_blockers storage_warnings);
use Regent::Util::Json 'boolean';

sub flags ($self) { return 'json' }

sub run ($self) {
    my $cluster = $self->cluster;
    load_memory_if_whole($cluster)->get;
    my $result = examine($cluster);
    $self->print_result($result, lines($result));
    return $result->{ok} ? 0 : 1;
}

sub examine ($cluster) {
    my $survey = survey($cluster)->get;
    my ($primary, $why) = find_primary($survey);
    my %result = (cluster => $cluster->name, findings => [$primary ? () : _without_primary($survey, $why)]);
    if ($primary) {
        my %plans = rehearse($survey, $primary);
        my %fence = map { $_ => 1 } map { $_->{fences}->@* } @plans{qw(crash host_loss)};
        $fence{lease_expired} = 1 if $survey->{settings}{self_fence};
        %result = (
            %result, $plans{crash}->%{qw(primary winner reason passed_over)},
            findings   => [findings($survey, $primary, \%plans)],
            fences     => [sort keys %fence],
            reseedable => [pairkeys pairgrep { !@$b } rehearse_reseeds($survey, $primary)],
            outlook    => is_up($primary) ? outlook($survey, $primary, \%plans) : undef,
        );
    }
    push $result{findings}->@*, _about_proxies($cluster, $survey), _about_storage($cluster->store),
        _about_config($cluster->config);
    return { %result, ok => boolean(!grep { $_->{severity} eq 'error' } $result{findings}->@*) };
}

sub _without_primary ($survey, $why) {
    return {
        severity => 'error',
        code     => 'no_primary',
        server   => undef,
        text     => "cannot tell which server is the primary: $why",
        remedy   => 'List the primary and its replicas in the config, and leave only the primary writable.'
        },
        map { {
        severity => 'error',
        code     => 'unreachable',
        server   => $_->{id},
        text     => "it cannot be reached: $_->{error}",
        remedy   => 'Check hostname, port, user and password.'
        } } grep { !is_up($_) } $survey->{servers}->@*;
}

sub _about_proxies ($cluster, $survey) {
    my %remedy =
        (wrong => 'A monitor puts right what it can.', down => 'Start it, or correct its address.', failing => '');
    my @troubles = map { {
        severity => 'error',
        code     => "proxy_$_->{state}",
        server   => undef,
        text     => $_->{text},
        remedy   => $remedy{ $_->{state} }
    } }
        grep { $_->{text} } look_at_proxies($cluster, $survey)->get;
    return @troubles, map { {
        severity => 'note',
        code     => 'proxy_hold',
        server   => undef,
        text     => $_->name . ': ' . $_->caveat,
        remedy   => 'Upgrade it to 2.6.20, 2.8.12, 3.0.6 or later, or set hold_timeout=0 to hold nobody.'
    } }
        grep { $_->caveat && $cluster->config->get('hold_timeout') } $cluster->routes->proxies;
}

sub _about_storage ($store) {
    my %plain = (server => undef, remedy => '');
    return map({ +{ %plain, %$_, severity => 'error' } } storage_blockers($store)->get),
        map { +{ %plain, %$_, severity => 'warning' } } storage_warnings($store);
}

sub _about_config ($config) {
    my $unused = $config->unused;
    return
        map({ { severity => 'warning', code => 'config', server => undef, text => $_, remedy => '' } }
        $config->warnings->@*), map { {
        severity => 'note',
        code     => 'unused_parameter',
        server   => undef,
        text     => "$_ is not needed: $unused->{$_}",
        remedy   => 'It may be removed.'
        } }
        sort keys %$unused;
}

# A note that is true of several servers is given once.
sub _finding_lines (@findings) {
    my $gist  = sub ($finding) { $finding->{severity} eq 'note' ? join("\0", @$finding{qw(text remedy)}) : "$finding" };
    my %alike = partition_by { $gist->($_) } @findings;
    my @lines;
    for my $finding (uniq_by { $gist->($_) } @findings) {
        my $servers = join ', ', map { $_->{server} // () } $alike{ $gist->($finding) }->@*;
        push @lines, sprintf '%-7s  %s%s', $finding->{severity}, $servers && "$servers: ", $finding->{text};
        push @lines, "         $finding->{remedy}" if $finding->{remedy};
    }
    return @lines;
}

sub lines ($result) {
    my @lines = _finding_lines($result->{findings}->@*);
    return @lines if !$result->{primary};
    my ($outlook, $why) = @$result{qw(outlook passed_over)};
    my @summary = (
        Primary => $result->{primary},
        Promote => $result->{winner} ? "$result->{winner}: $result->{reason}" : 'nobody',
        map({ (Not => "$_: $why->{$_}") } sort keys %$why),
        Fences => join(', ', map { tr/_/ /r } $result->{fences}->@*) || 'none',
        Reseed => $result->{reseedable}->@*
        ? 'could rebuild ' . join(', ', $result->{reseedable}->@*)
        : 'could not run',
        map { (ucfirst tr/_/ /r => $outlook->{$_}) } $outlook ? qw(detection crash power_cut partition) : (),
    );
    push @lines, '' if @lines;
    push @lines, sprintf '%-10s %s', shift(@summary) . ':', shift @summary while @summary;
    return @lines;
}

1;

__END__

=head1 NAME

regent check - find what would block a failover, or lose data in one

=head1 SYNOPSIS

  regent check [--conf FILE] [--global-conf FILE] [--json]

=head1 DESCRIPTION

Reads every server, and tries over SSH what a failover may need on each host. It rehearses the way to the feed,
and each replica's login to each candidate. It changes nothing and runs no hook.

Each finding has a severity (error, warning or note), a server and a remedy. The report ends with the replica that
would be promoted now, the fences at hand, the servers that a reseed could rebuild, how soon a failure is seen, and
what a crash, a power cut and a partition would lose.

=head1 EXIT CODES

0 no error was found, 1 an error was found, 2 bad usage or config.

=cut
