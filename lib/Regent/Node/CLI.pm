package Regent::Node::CLI;

use v5.26;
use warnings;
use experimental 'signatures';

# `regent-node VERB`. Flags may be spelt with - or _, as MHA's node commands spell them.

use Getopt::Long ();
use POSIX 'strftime';
use Regent;
use Regent::Node::LocalServer;
use Regent::Node::Prefetch;
use Regent::Node::Purge;
use Regent::Node::Save;
use Regent::Position::File qw(position position_text);
use Regent::Util::Error    qw(error_kind error_text fail);
use Regent::Util::Printable 'printable';

my %VERB = (
    'purge-relay-logs' =>
        [\&purge_relay_logs, Regent::Node::LocalServer::FLAGS, qw(workdir=s force disable-relay-log-purge)],
    'prefetch'     => [\&prefetch, Regent::Node::LocalServer::FLAGS, qw(channel=s connections=i seconds=f until-idle)],
    'save-binlogs' => [\&save_binlogs, qw(binlog-dir=s start-file=s start-pos=i output-file=s relay)],
);

sub run ($class, $verb = '', @arguments) {
    my $exit = eval {
        return show_version('regent-node') if $verb eq '--version';
        return show_help() if grep { /\A(?:--help|-h)\z/ } $verb, @arguments;
        my ($action, @flags) = ($VERB{$verb}
                // fail(usage => 'name one of ' . join(', ', sort keys %VERB) . q{. See 'regent-node --help'}))->@*;
        $action->(parse_flags(\@arguments, @flags));
    };
    return $exit if defined $exit;
    say {*STDERR} 'regent-node: ', printable(error_text($@));
    return error_kind($@) eq 'usage' ? 2 : 1;
}

sub show_version ($name) {
    say "$name $Regent::VERSION";
    return 0;
}

sub show_help () {
    require Pod::Usage;
    Pod::Usage::pod2usage(-verbose => 2, -noperldoc => 1, -exitval => 'NOEXIT', -output => \*STDOUT);
    return 0;
}

sub parse_flags ($arguments, @flags) {
    local $SIG{__WARN__} = sub ($problem) { fail(usage => lcfirst $problem) };
    Getopt::Long::GetOptionsFromArray($arguments, \my %values,
        map { s/\A([\w-]*-[\w-]*)/"$1|" . $1 =~ tr{-}{_}r/er } @flags);
    fail(usage => "unexpected argument '$arguments->[0]'") if @$arguments;
    return %values;
}

sub purge_relay_logs (%flags) {
    my $stamped = sub ($text) { say strftime('%Y-%m-%d %H:%M:%S: ', localtime), $text };
    local $0 = 'purge_relay_logs';    # hides a --password from ps
    $stamped->('purge_relay_logs script started.');
    my $server = Regent::Node::LocalServer->new(%flags);
    Regent::Node::Purge->run(
        server  => $server,
        workdir => $flags{workdir} // '/var/tmp',
        force   => $flags{force},
        disable => $flags{'disable-relay-log-purge'},
        say     => sub ($text) { say printable($text) }
    );
    $stamped->('All relay log purging operations succeeded.')
        if !$server->settings->{purges} || $flags{'disable-relay-log-purge'};
    return 0;
}

sub prefetch (%flags) {
    local $0 = 'regent-node prefetch';
    my $connections = $flags{connections};
    fail(usage => '--connections takes 1 to 64') if defined $connections && ($connections < 1 || $connections > 64);
    STDOUT->autoflush(1);
    Regent::Node::Prefetch->run(
        server      => Regent::Node::LocalServer->new(%flags),
        channel     => $flags{channel},
        connections => $connections,
        seconds     => $flags{seconds},
        until_idle  => $flags{'until-idle'},
        say         => sub ($text) { say printable($text) }
    );
    return 0;
}

sub save_binlogs (%flags) {
    defined $flags{$_} or fail(usage => "--$_ is required") for qw(start-file output-file);
    my $summary = Regent::Node::Save::save(
        directories => [split /\s*,\s*/, $flags{'binlog-dir'} // '/var/lib/mysql'],
        from        => position($flags{'start-file'}, $flags{'start-pos'} || 4),
        output      => $flags{'output-file'},
        relay       => $flags{relay},
    );
    say $summary->{transactions}
        ? "Saved $summary->{transactions} transactions, up to ${\ position_text($summary->{to})}, in $flags{'output-file'}."
        : 'There are no transactions to save.';
    fail(corrupt => $summary->{problem}) if $summary->{problem};
    return $summary->{transactions} ? 0 : 10;
}

1;
