package Regent::Node::MhaCommands;

use v5.26;
use warnings;
use experimental 'signatures';

# purge_relay_logs and save_binary_logs: MHA's flags and exit codes on regent-node's verbs.

use File::Basename qw(basename dirname);
use Regent::Node::CLI;
use Regent::Node::LocalServer;
use Regent::Util::Error qw(error_text fail);
use Regent::Util::Printable 'printable';

sub purge_relay_logs (@arguments) {
    return _run(
        \@arguments,
        [Regent::Node::LocalServer::FLAGS, qw(workdir=s force disable-relay-log-purge relay-log-info=s use-hardlink=i)],
        sub (%flags) {
            Regent::Node::CLI::purge_relay_logs(
                $flags{'defaults-file'}
                ? ()
                : (user => 'root', host => '127.0.0.1', port => $flags{socket} ? undef : 3306),
                %flags
            );
        }
    );
}

sub save_binary_logs (@arguments) {
    my @flags =
        qw(command=s start-file=s binlog-prefix=s start-pos=i output-file=s binlog-dir=s relay-log-info=s datadir=s oldest-version=s
        skip-filter=i handle-raw-binlog=i disable-log-bin=i client-bindir=s client-libdir=s manager-version=s debug);
    return _run(
        \@arguments,
        \@flags,
        sub (%flags) {
            my $command = $flags{command} // '';
            fail(usage => '--command must be test or save') if $command !~ /\A(?:test|save)\z/;
            $flags{'binlog-dir'} //= '/var/lib/mysql';
            return _test(%flags) if $command eq 'test';
            fail(usage => 'only binary output is written; pass the file to mysqlbinlog for text')
                if !($flags{'handle-raw-binlog'} // 1);
            my @relay =
                $flags{'relay-log-info'}
                ? (
                relay        => 1,
                'binlog-dir' => join ',',
                $flags{datadir} // (), $flags{'binlog-dir'}, dirname $flags{'relay-log-info'}
                )
                : ();
            return Regent::Node::CLI::save_binlogs(%flags, @relay);
        }
    );
}

sub _test (%flags) {
    my $name = $flags{'start-file'}
        // ($flags{'binlog-prefix'} // fail(usage => '--start_file or --binlog_prefix is required')) . '.[0-9]*';
    my ($found) = grep { -r } map { glob qq{"$_/$name"} } split /\s*,\s*/, $flags{'binlog-dir'};
    fail(unreadable => "no readable binlog $name in $flags{'binlog-dir'}") if !$found;
    fail(usage      => "cannot write beside $flags{'output-file'}")
        if $flags{'output-file'} && !-w dirname $flags{'output-file'};
    say 'Binlog found at ', dirname($found);
    return 0;
}

sub _run ($arguments, $flags, $action) {
    my $exit = eval {
        my %flags = Regent::Node::CLI::parse_flags($arguments, @$flags, qw(help version));
              $flags{help}    ? Regent::Node::CLI::show_help()
            : $flags{version} ? Regent::Node::CLI::show_version(basename($0) . ' version 0.58, Regent')
            :                   $action->(%flags);
    };
    return $exit // say({*STDERR} printable(error_text($@))) && 1;
}

1;
